<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite tests="7" failures="6" errors="1" name="jobtrack">
    <testcase classname="jobtrack" name="left behind: job HELD  train">
      <failure message="cancelled  job HELD  train  was PENDING  [recorded]" type="ended">cancelled  job HELD  train  was PENDING  [recorded]</failure>
    </testcase>
    <testcase classname="jobtrack" name="left behind: pid ENGINE  engine --api-ke on HOST">
      <failure message="killed     pid ENGINE  engine --api-key ***  GPU 0, 70 GiB  SIGTERM  [marked]" type="ended">killed     pid ENGINE  engine --api-key ***  GPU 0, 70 GiB  SIGTERM  [marked]</failure>
    </testcase>
    <testcase classname="jobtrack" name="left behind: pid SERVER  server on HOST">
      <failure message="killed     pid SERVER  server  freed port PORT  SIGTERM  [marked]" type="ended">killed     pid SERVER  server  freed port PORT  SIGTERM  [marked]</failure>
    </testcase>
    <testcase classname="jobtrack" name="left behind: pid STUBBORN  stubborn on HOST">
      <failure message="killed     pid STUBBORN  stubborn  SIGKILL  [marked]" type="ended">killed     pid STUBBORN  stubborn  SIGKILL  [marked]</failure>
    </testcase>
    <testcase classname="jobtrack" name="left behind: GPU 0">
      <failure message="freed      GPU 0       70 GiB  card in use: 70.5 GiB before, 480 MiB now  [NVML]" type="ended">freed      GPU 0       70 GiB  card in use: 70.5 GiB before, 480 MiB now  [NVML]</failure>
    </testcase>
    <testcase classname="jobtrack" name="left behind: shm /dev/shm/nccl-SEGMENT">
      <failure message="removed    shm /dev/shm/nccl-SEGMENT  4 KiB  [open or mapped]" type="ended">removed    shm /dev/shm/nccl-SEGMENT  4 KiB  [open or mapped]</failure>
    </testcase>
    <testcase classname="jobtrack" name="not checked: /BOX/out/jobs.txt:4">
      <error message="UNKNOWN    /BOX/out/jobs.txt:4  line 4 is not understood: 'sbatch:' is not a job ID such as 12, 12_4, 12_[1-3], 12+1, 12.0 or 12;cluster  [ledger]" type="unknown">UNKNOWN    /BOX/out/jobs.txt:4  line 4 is not understood: 'sbatch:' is not a job ID such as 12, 12_4, 12_[1-3], 12+1, 12.0 or 12;cluster  [ledger]</error>
    </testcase>
  </testsuite>
</testsuites>
