# A counter can be above zero when it is first scraped, and increase() never sees that part. So each rule on a
# counter also takes the whole value of a series that was not there five minutes ago.
groups:
  - name: policy-broker
    rules:
      - alert: PolicyBrokerDown
        expr: up{job="policy-broker"} == 0 or absent(up{job="policy-broker"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: '{{ or $labels.instance "Every broker" }} has been unreachable for a minute.'

      - alert: PolicyBrokerFallbackActions
        expr: |
          sum by (behavior, reason) (
            (policy_broker_fallback_actions_total unless policy_broker_fallback_actions_total offset 5m)
            or increase(policy_broker_fallback_actions_total[5m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "Agents of {{ $labels.behavior }} got idle actions ({{ $labels.reason }}). See policy-broker status."

      - alert: PolicyBrokerModelLoadFailed
        expr: sum by (instance) (policy_broker_refused_models) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has a model that is refused or absent. See policy-broker status."

      # Unity's default physics step is 20 ms, and the game waits for each reply.
      - alert: PolicyBrokerSlowSteps
        expr: |
          histogram_quantile(
            0.99, sum by (instance, le) (rate(policy_broker_step_duration_seconds_bucket{stage="total"}[2m]))
          ) > 0.02
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Over 1% of the steps on {{ $labels.instance }} take more than 20 ms."

      - alert: PolicyBrokerRecordsDropped
        expr: |
          sum by (instance, reason) (
            (
              policy_broker_recording_dropped_records_total
              unless policy_broker_recording_dropped_records_total offset 5m
            )
            or increase(policy_broker_recording_dropped_records_total[5m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} left records out of its recording ({{ $labels.reason }})."
