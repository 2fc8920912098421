# `capsight up` deploys these, and sets CAPSIGHT_WORKSPACE.
name: capsight

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $CAPSIGHT_WORKSPACE }}"

deployments:
  - name: local
    entrypoint: capsight.flows.pretrain.pretrain_flow
    work_pool:
      name: capsight
