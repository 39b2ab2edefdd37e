<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite tests="1" failures="0" errors="0" name="jobtrack">
    <testcase classname="jobtrack" name="nothing was left behind" />
  </testsuite>
</testsuites>
