"""The labels that tie a container or a network to a run, and to the test that made it."""

RUN, TEST = "jobtrack.run", "jobtrack.test"
