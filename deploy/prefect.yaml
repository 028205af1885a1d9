# For teams that keep their deployments in Prefect's own format: `prefect deploy --all`.
# `tokenblend deploy BLEND` makes the same deployment without this file.
name: tokenblend

# The flow comes from the installed package. Without a step, Prefect would send workers to the deployer's directory.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: /tmp

deployments:
  - name: my-blend
    entrypoint: tokenblend.flows.blend.prepare_blend
    parameters:
      blend: /data/blend.yaml # as the worker sees it
    schedules:
      - cron: "0 3 * * 1" # the blend file's `schedule` is not read here
    concurrency_limit: 1
    work_pool:
      name: tokenblend
      # So that its runs start in order: prefect work-queue create tokenblend-my-blend --pool tokenblend --limit 1
      work_queue_name: tokenblend-my-blend
      job_variables:
        env:
          DO_NOT_TRACK: "1"
