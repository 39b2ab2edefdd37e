"""When a card counts as free, and which cards a job's variables give it."""

import pytest

from jobtrack.base.errors import WrongCall
from jobtrack.resources.cards import Card, cards_of_job
from tests.support.gpus import GIB, MIB

NVIDIA = [Card(name, f"nvidia{name}", uuids=(f"GPU-{name}abc-def",), model="H100") for name in "135"]
MIG = [Card(f"0/mig{slot}", "nvidia0", uuids=(f"MIG-{slot}abc", "GPU-0abc")) for slot in "01"]
AMD = [Card(name, f"dri/renderD12{name}", uuids=(f"GPU-{name}abc",)) for name in "012"]
UNLIKE = [NVIDIA[0], NVIDIA[1]._replace(model="T400")]
CUDA, HIP, ROCR = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR"))


@pytest.mark.parametrize(
    ("used", "clients", "services", "max_used", "is_taken"),
    [
        (870 * MIB, {}, (), None, False),
        (70 * GIB, {}, (), None, True),
        (900 * MIB, {1: 420 * MIB}, (), None, True),
        (500 * MIB, {1: None}, (), None, True),
        (510 * MIB, {1: 30 * MIB}, (), None, False),
        (1400 * MIB, {1: 700 * MIB, 2: 200 * MIB}, (1, 2), None, False),
        (2 * GIB, {1: 700 * MIB, 2: 700 * MIB}, (1, 2), None, True),
        (70 * GIB, {1: None}, (1,), None, True),
        (3 * GIB, {1: 2 * GIB}, (), 4 * GIB, False),
        (480 * MIB, {}, (), 100 * MIB, True),
        (None, {1: GIB}, (), 4 * GIB, True),
    ],
)
def test_a_card_is_taken(used, clients, services, max_used, is_taken):
    assert Card("0", "nvidia0", used, clients, services=frozenset(services)).is_taken(max_used) is is_taken


@pytest.mark.parametrize(
    ("cards", "environ", "names"),
    [
        (NVIDIA, {}, "1 3 5"),
        (NVIDIA, {CUDA: "2, 0,"}, "5 1"),
        (NVIDIA, {CUDA: "0,7,1"}, "1"),
        (NVIDIA, {CUDA: "GPU-3ABC,GPU-5abc-def"}, "3 5"),
        *((NVIDIA, {CUDA: none}, "") for none in ("", "-1", "NoDevFiles")),
        (NVIDIA, {ROCR: "0"}, "1 3 5"),
        (MIG, {CUDA: "MIG-1abc"}, "0/mig1"),
        *((MIG, {CUDA: whole}, "0/mig0 0/mig1") for whole in ("0", "GPU-0abc", "MIG-GPU-0abc/1/0")),
        (AMD, {ROCR: "2,1", HIP: "0", CUDA: "1"}, "2"),
        (AMD, {CUDA: "1"}, "1"),
        (AMD, {"GPU_DEVICE_ORDINAL": "2"}, "2"),
        (AMD, {ROCR: "", CUDA: "0"}, ""),
        ([NVIDIA[1], AMD[0]], {}, "3 0"),
        ([NVIDIA[1], AMD[0]], {CUDA: "0"}, "3"),
        ([NVIDIA[1], AMD[0]], {HIP: "0"}, "0"),
        (UNLIKE, {CUDA: "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "3"),
        (UNLIKE, {CUDA: "1,0"}, "3 1"),
        (UNLIKE, {CUDA: "GPU-3"}, "3"),
    ],
)
def test_the_cards_of_a_job(cards, environ, names):
    assert [card.name for card in cards_of_job(cards, environ)] == names.split()


@pytest.mark.parametrize(
    ("cards", "environ"),
    [(NVIDIA, {CUDA: "3"}), (NVIDIA, {CUDA: "GPU-f"}), (AMD, {ROCR: "2", CUDA: "2"}), (UNLIKE, {CUDA: "0"})],
)
def test_unclear_variables_are_not_taken_for_no_card(cards, environ):
    with pytest.raises(WrongCall):
        cards_of_job(cards, environ)
