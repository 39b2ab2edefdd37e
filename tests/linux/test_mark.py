"""The mark, and the run IDs that it holds."""

from hypothesis import given
from hypothesis import strategies as st

from jobtrack.linux import mark


@given(st.integers(0, 2**64), st.integers(0, 2**64))
def test_a_nested_id_names_its_outermost_run_and_fits_a_limit(one, other):
    outer = mark.new_id(one)
    nested = mark.new_id(other, outer)
    assert mark.outermost(mark.new_id(one, nested)) == mark.outermost(nested) == outer != nested
    assert mark.is_run_id(nested)
    assert 2**62 <= mark.value(mark.RUN, nested) < 2**63 - 1


def test_a_mark_that_prlimit_may_not_read_is_read_from_the_file(box):
    run = box.start_run("emptied_environment")
    code = f"""
        import resource
        def refused(*arguments): raise PermissionError
        from jobtrack.linux import mark
        usual = mark.read({run.pid("emptied_environment")})
        resource.prlimit = refused
        print(usual == mark.read({run.pid("emptied_environment")}), usual[1])
    """
    assert box.python(code).out.split() == ["True", box.journals()[0].name[:15]]
