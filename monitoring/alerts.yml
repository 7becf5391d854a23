# Prometheus alert rules. Add this file under `rule_files`.
groups:
  - name: understudy
    rules:
      - alert: UnderstudyLosesRequests
        expr: sum(rate(understudy_requests_total{ending="lost"}[5m])) / sum(rate(understudy_requests_total[5m])) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of requests get an error that is no fault of theirs."}
      - alert: UnderstudyProviderDown
        expr: understudy_breaker{state="open"} == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.provider }} has been out for five minutes. The status page says why."}
      - alert: UnderstudyQueueIsSlow
        expr: histogram_quantile(0.95, sum by (le) (rate(understudy_queue_wait_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One request in twenty waits over 10 s for its first call."}
      - alert: UnderstudyBudgetRunsOut
        expr: predict_linear(understudy_budget_left_usd[30m], 3600) < 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "At this rate, {{ $labels.provider }} has no budget left within an hour."}
      - alert: UnderstudyWithoutRedis
        expr: understudy_redis_sharing == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps to its share of the limits, and cannot work jobs."}
      - alert: UnderstudyLedgerFails
        expr: understudy_ledger_failing == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot save its spend, so a restart would reset its budgets."}
