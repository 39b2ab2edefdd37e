"""One table of settings serves the commands, the guard and the plugin."""

import click
import pytest

from jobtrack.base import settings
from jobtrack.base.errors import WrongCall
from jobtrack.cli import group

TABLE = {setting.variable: setting for setting in vars(settings).values() if isinstance(setting, settings.Setting)}


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for variable in TABLE:
        monkeypatch.delenv(variable, raising=False)


def test_every_flag_with_a_variable_is_in_the_table():
    commands = [group.get_command(None, name) for name in group.list_commands(None)]
    options = [option for command in commands for option in command.params if isinstance(option, click.Option)]
    for option in filter(lambda option: option.envvar, options):
        assert option.opts == [TABLE[option.envvar].flag]
        assert option.default == TABLE[option.envvar].default


def test_what_is_given_wins_over_a_variable_and_that_over_the_default(monkeypatch):
    monkeypatch.setenv("JOBTRACK_GRACE", "2m")
    monkeypatch.setenv("JOBTRACK_DEADLINE", " 5 ")
    monkeypatch.setenv("JOBTRACK_SLURM_TRIES", " ")
    assert settings.options(grace=0) == settings.Options(grace=0, deadline=5)


def test_a_variable_turns_no_guard_into_a_dry_run(monkeypatch):
    monkeypatch.setenv("JOBTRACK_DRY_RUN", "1")
    monkeypatch.setenv("JOBTRACK_NO_WAIT", "1")
    assert settings.options() == settings.Options()


def test_an_empty_list_of_daemons_is_not_the_default_list(monkeypatch):
    assert "tmux" in settings.options().shared_daemons
    monkeypatch.setenv("JOBTRACK_SHARED_DAEMONS", "")
    assert settings.options().shared_daemons == ()


@pytest.mark.parametrize("variable", ["JOBTRACK_GRACE", "JOBTRACK_SLURM_BACKEND", "JOBTRACK_SLURM_TRIES"])
def test_a_bad_value_is_refused_by_the_name_of_its_variable(monkeypatch, variable):
    monkeypatch.setenv(variable, "many")
    with pytest.raises(WrongCall, match=f"{variable}: 'many' is not"):
        settings.options()


def test_a_mistyped_switch_makes_jobtrack_do_less(monkeypatch):
    switches = [setting for setting in TABLE.values() if setting.default is False]
    for setting in switches:
        monkeypatch.setenv(setting.variable, "ture")
    turned_on = {setting.name for setting in switches if setting.read()}
    assert turned_on == {"observe", "dry_run", "disable", "no_capture", "no_stacks"}
