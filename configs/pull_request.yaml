# A short gate for a change: neuri fuzz --config-name pull_request fuzz.baseline=PYTHON
# It fails on a bug that the baseline does not have. With none, it fails on any that is not known.
defaults: [neuri, _self_]

fuzz:
  time: 2m
  seed: 0
  root: pull_request_report
  baseline: ${oc.env:NEURI_BASELINE,null}
  fail_on_finding: true
  reduce_time: 15s
out:
  junit: ${fuzz.root}/junit.xml
