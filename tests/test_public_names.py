import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from monitor.torch_private import needs
from tests.public_names import PINNED, public_names


def test_no_public_name_flag_or_tag_has_gone_and_each_new_one_is_pinned():
    # The tags depend on a process's children, and other tests leave some, such as the compiler's workers.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        found = fresh.submit(public_names, "run").result()
    pinned = set(PINNED.read_text().splitlines())
    found |= {"tag system/activations_bytes"} if needs.SAVED_TENSORS.lack else set()
    assert sorted(pinned - found) == [], "Programs rely on these. Only a new optional argument may change a line."
    assert sorted(found - pinned) == [], "To promise these for good, run: python -m tests.public_names"
