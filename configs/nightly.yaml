# An hour of new tests that continues last night's report: neuri fuzz --config-name nightly
defaults: [neuri, _self_]

fuzz:
  time: 1h
  root: nightly_report
  baseline: ${oc.env:NEURI_BASELINE,null}
  fail_on_finding: true
