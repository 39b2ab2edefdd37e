"""Work that one thread hands to another."""

from jobtrack.base.clock import Deadline
from jobtrack.base.thread import Mailbox


def test_an_emptied_mailbox_does_not_wait_when_there_is_no_time():
    """Many times, since the hang that this guards against needs an unlucky microsecond."""
    mailbox, done = Mailbox(), []
    for number in range(100_000):
        assert not mailbox.do_next(Deadline(0))
        mailbox.post(lambda number=number: done.append(number))
        assert mailbox.do_next(Deadline(0))
    assert done == list(range(100_000))
