# `capsight up` deploys these, and sets CAPSIGHT_WORKSPACE.
name: capsight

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
    entrypoint: capsight.flows.promote.promote_flow
    work_pool: *pool
    schedules: []
