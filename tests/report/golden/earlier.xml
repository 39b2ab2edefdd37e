<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite tests="8" failures="7" errors="1" name="jobtrack">
    <testcase classname="test_a.py::test_b" name="left behind: pid 7 engine on gpu08">
      <failure message="killed  pid 7  engine  GPU 0, 3 GiB; GPU 1, memory unknown  freed ports 80, 81  from test_a.py::test_b  SIGKILL  (started by this run)" type="ended">killed  pid 7  engine  GPU 0, 3 GiB; GPU 1, memory unknown  freed ports 80, 81  from test_a.py::test_b  SIGKILL  (started by this run)</failure>
    </testcase>
    <testcase classname="jobtrack" name="left behind: pid 7">
      <failure message="requested  pid 7  (started by this run)" type="requested">requested  pid 7  (started by this run)</failure>
    </testcase>
    <testcase classname="jobtrack" name="left behind: pid 7">
      <failure message="would kill  pid 7  (started by this run)" type="planned">would kill  pid 7  (started by this run)</failure>
    </testcase>
    <testcase classname="jobtrack" name="left behind: pid 7">
      <failure message="REMAINS  pid 7  (started by this run)" type="remains">REMAINS  pid 7  (started by this run)</failure>
    </testcase>
    <testcase classname="jobtrack" name="left behind: job 1">
      <failure message="cancelled  Slurm job 1  (any)" type="ended">cancelled  Slurm job 1  (any)</failure>
    </testcase>
    <testcase classname="jobtrack" name="left behind: GPU 1">
      <failure message="freed  GPU 1  1.5 KiB  (any)" type="ended">freed  GPU 1  1.5 KiB  (any)</failure>
    </testcase>
    <testcase classname="jobtrack" name="left behind: shm 1">
      <failure message="removed  shm 1  (any)" type="ended">removed  shm 1  (any)</failure>
    </testcase>
    <testcase classname="jobtrack" name="not checked: pid 5 pytest on gpu07">
      <error message="UNKNOWN  pid 5  pytest  not checked: it is on another host. Reap on gpu07  (this run's main process)" type="unknown">UNKNOWN  pid 5  pytest  not checked: it is on another host. Reap on gpu07  (this run's main process)</error>
    </testcase>
  </testsuite>
</testsuites>
