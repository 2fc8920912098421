# `capsight up` deploys these, and sets CAPSIGHT_WORKSPACE and CAPSIGHT_WORK_POOL.
name: capsight

definitions:
  # true: new labelled data is trained on, judged, promoted and indexed, with nobody at hand.
  retraining: &retraining false
  # true: the images in the monitor flow's source are tested for drift every night.
  monitoring: &monitoring false
  # true: failures, refusals and drift are sent to the notify flow's block.
  notifying: &notifying false
  # Other workspaces on the same server have events of their own.
  here: &here
    prefect.resource.role: work-pool
    prefect.resource.name: "{{ $CAPSIGHT_WORK_POOL }}"

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $CAPSIGHT_WORKSPACE }}"

# Any of them may have schedules, such as [{cron: "0 2 * * *", timezone: UTC}].
deployments:
  - name: local
    entrypoint: capsight.flows.pretrain.pretrain_flow
    work_pool: &pool
      name: capsight
    schedules: []

  - name: local
    entrypoint: capsight.flows.evaluate.evaluate_flow
    work_pool: *pool
    schedules: []

  - name: local
    entrypoint: capsight.flows.sweep.sweep_flow
    work_pool: *pool
    schedules: []

  - name: local
    entrypoint: capsight.flows.predict.predict_flow
    work_pool: *pool
    schedules: []

  - name: local
    entrypoint: capsight.flows.predict.monitor_flow
    work_pool: *pool
    parameters: {source: data/incoming}
    schedules: [{cron: "0 3 * * *", timezone: UTC, active: *monitoring}]

  - name: local
    entrypoint: capsight.flows.retrain.watch_flow
    work_pool: *pool
    schedules: [{interval: 900, active: *retraining}]

  - name: local
    entrypoint: capsight.flows.retrain.retrain_flow
    work_pool: *pool
    parameters: {from_champion: false}
    triggers:
      - name: retrain on new data or drift
        enabled: *retraining
        expect: [capsight.data.changed, capsight.drift.detected]
        match_related: *here

  - name: local
    entrypoint: capsight.flows.promote.promote_flow
    work_pool: *pool
    schedules: []
    triggers:
      - name: judge a retrained model
        enabled: *retraining
        expect: [capsight.model.retrained]
        match_related: *here
        parameters: {model: "{{ event.payload.model }}"}

  - name: local
    entrypoint: capsight.flows.predict.index_flow
    work_pool: *pool
    parameters: {out: index}
    schedules: []
    triggers:
      - name: index with the new champion
        enabled: *retraining
        expect: [capsight.model.promoted]
        match_related: *here

  - name: local
    entrypoint: capsight.flows.notify.notify_flow
    work_pool: *pool
    parameters: {block: slack-webhook/capsight}
    triggers:
      - name: tell of a failure or a refusal
        enabled: *notifying
        expect: [prefect.flow-run.Failed, prefect.flow-run.Crashed]
        match_related:
          - *here
          - {prefect.resource.role: flow, prefect.resource.name: "!notify-flow"}
        parameters:
          subject: "capsight: {{ flow.name }} failed"
          body: "{{ flow_run.name }}: {{ event.resource['prefect.state-message'] }}"
      - name: tell of drift
        enabled: *notifying
        expect: [capsight.drift.detected]
        match_related: *here
        parameters: {subject: "capsight: drift", body: "{{ event.payload.message }}"}
