<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite tests="7" failures="0" errors="1" skipped="6" name="jobtrack">
    <testcase classname="jobtrack" name="not checked: /BOX/out/jobs.txt:4">
      <error message="UNKNOWN  /BOX/out/jobs.txt:4  line 4 is not understood: 'sbatch:' is not a job ID such as 12, 12_4, 12_[1-3], 12+1, 12.0 or 12;cluster" type="unknown">UNKNOWN  /BOX/out/jobs.txt:4  line 4 is not understood: 'sbatch:' is not a job ID such as 12, 12_4, 12_[1-3], 12+1, 12.0 or 12;cluster</error>
    </testcase>
    <testcase classname="jobtrack" name="interrupted (cancelled): job HELD  train">
      <skipped message="cancelled  Slurm job HELD  train  was PENDING  (recorded by this run)" type="ended">cancelled  Slurm job HELD  train  was PENDING  (recorded by this run)</skipped>
    </testcase>
    <testcase classname="jobtrack" name="interrupted (cancelled): pid ENGINE  engine on HOST">
      <skipped message="killed  pid ENGINE  engine  GPU 0, 70 GiB  SIGTERM  (started by this run)" type="ended">killed  pid ENGINE  engine  GPU 0, 70 GiB  SIGTERM  (started by this run)</skipped>
    </testcase>
    <testcase classname="jobtrack" name="interrupted (cancelled): pid SERVER  server on HOST">
      <skipped message="killed  pid SERVER  server  freed port PORT  SIGTERM  (started by this run)" type="ended">killed  pid SERVER  server  freed port PORT  SIGTERM  (started by this run)</skipped>
    </testcase>
    <testcase classname="jobtrack" name="interrupted (cancelled): pid STUBBORN  stubborn on HOST">
      <skipped message="killed  pid STUBBORN  stubborn  SIGKILL  (started by this run)" type="ended">killed  pid STUBBORN  stubborn  SIGKILL  (started by this run)</skipped>
    </testcase>
    <testcase classname="jobtrack" name="interrupted (cancelled): GPU 0">
      <skipped message="freed  GPU 0  70 GiB  card in use: 70.5 GiB before, 480 MiB now  (held by this run)" type="ended">freed  GPU 0  70 GiB  card in use: 70.5 GiB before, 480 MiB now  (held by this run)</skipped>
    </testcase>
    <testcase classname="jobtrack" name="interrupted (cancelled): shm /dev/shm/nccl-SEGMENT">
      <skipped message="removed  shm /dev/shm/nccl-SEGMENT  4 KiB  (used by this run)" type="ended">removed  shm /dev/shm/nccl-SEGMENT  4 KiB  (used by this run)</skipped>
    </testcase>
  </testsuite>
</testsuites>
