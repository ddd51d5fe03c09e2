# A short gate that fails on any bug not listed in patches/: neuri fuzz --config-name pull_request
defaults: [neuri, _self_]

fuzz:
  time: 2m
  seed: 0
  root: pull_request_report
  fail_on_finding: true
  reduce_time: 15s
