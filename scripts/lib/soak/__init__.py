"""A seeded soak: many runs of two users at once, under faults, checked against an account that jobtrack has no part in.

The account is kept in three ways. Each run's processes hold a lock that shows whether any of them lives. Each job is
named after its run. And every process writes down each signal that it can catch, so that a signal to a run which the
soak has not doomed yet shows even when it is survived. A neighbouring job shows that it was left alone by finishing its
work.
"""
