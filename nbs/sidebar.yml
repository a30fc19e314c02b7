website:
  sidebar:
    collapse-level: 2
    contents:
      - index.ipynb
      - section: Guides
        contents:
          - guides/metric_differs.ipynb
          - guides/early_stopping_hangs.ipynb
          - guides/preempted.ipynb
          - guides/long_epochs.ipynb
          - guides/memory_grows.ipynb
          - guides/slow_validation.ipynb
          - guides/curves_out_of_memory.ipynb
          - guides/history.ipynb
          - guides/experiment_trackers.ipynb
          - guides/notebook_gpus.ipynb
          - guides/own_callback.ipynb
      - section: Manual
        contents:
          - api/check.ipynb
          - manual/from_fastai.ipynb
          - manual/how_it_works.ipynb
          - manual/history_format.ipynb
          - manual/benchmarks.ipynb
      - section: Reference
        contents:
          - api/all.ipynb
          - section: Gathering
            contents:
              - api/gathering/gather.ipynb
              - api/gathering/merge.ipynb
              - api/gathering/torch_metric.ipynb
              - api/gathering/evaluate.ipynb
              - api/gathering/metric_columns.ipynb
              - api/gathering/cache.ipynb
          - section: Metrics
            contents:
              - api/metrics/stream.ipynb
              - api/metrics/counts.ipynb
              - api/metrics/overlap.ipynb
              - api/metrics/table.ipynb
              - api/metrics/confusion.ipynb
              - api/metrics/curves.ipynb
              - api/metrics/calibration.ipynb
              - api/metrics/regression.ipynb
          - section: Control
            contents:
              - api/control/decisions.ipynb
              - api/control/tracker.ipynb
              - api/control/stop.ipynb
              - api/control/checkpoint.ipynb
              - api/control/rank_zero.ipynb
              - api/control/launch.ipynb
              - api/control/lr_find.ipynb
              - api/core/callback.ipynb
          - section: Recording
            contents:
              - api/recording/logger.ipynb
              - api/recording/history.ipynb
              - api/recording/plots.ipynb
              - api/recording/validate_every.ipynb
              - api/recording/validate_on.ipynb
              - api/recording/log_rows.ipynb
              - api/recording/columns.ipynb
          - section: Diagnostics
            contents:
              - api/diagnostics/watchdog.ipynb
              - api/diagnostics/memory.ipynb
              - api/diagnostics/holders.ipynb
              - api/diagnostics/trace.ipynb
              - api/diagnostics/timer.ipynb
      - section: Internals
        contents:
          - api/moved.ipynb
          - section: Core
            contents:
              - api/core/comm.ipynb
              - api/core/direction.ipynb
              - api/core/exporting.ipynb
              - api/core/files.ipynb
              - api/core/generators.ipynb
              - api/core/guard.ipynb
              - api/core/loaders.ipynb
              - api/core/models.ipynb
              - api/core/names.ipynb
              - api/core/nested.ipynb
              - api/core/once.ipynb
              - api/core/one_process.ipynb
              - api/core/patching.ipynb
              - api/core/proxies.ipynb
              - api/core/ranks.ipynb
              - api/core/rendezvous.ipynb
              - api/core/roster.ipynb
              - api/core/run.ipynb
              - api/core/snapshot.ipynb
              - api/core/wire.ipynb
          - section: Gathering
            contents:
              - api/gathering/fallback.ipynb
              - api/gathering/fingerprint.ipynb
              - api/gathering/pool.ipynb
              - api/gathering/replay.ipynb
              - api/gathering/shard.ipynb
              - api/gathering/validation.ipynb
          - section: Metrics
            contents:
              - api/metrics/bins.ipynb
              - api/metrics/curve_state.ipynb
              - api/metrics/inputs.ipynb
              - api/metrics/kept.ipynb
              - api/metrics/per_item.ipynb
              - api/metrics/scale.ipynb
              - api/metrics/tally.ipynb
          - section: Recording
            contents:
              - api/recording/cells.ipynb
              - api/recording/console.ipynb
              - api/recording/rows.ipynb
              - api/recording/sheets.ipynb
              - api/recording/store.ipynb
          - section: Control
            contents:
              - api/control/checkpoint_file.ipynb
              - api/control/ending.ipynb
              - api/control/identity.ipynb
              - api/control/learner_state.ipynb
              - api/control/metric_state.ipynb
              - api/control/packing.ipynb
              - api/control/relay.ipynb
              - api/control/saved_fit.ipynb
              - api/control/scored.ipynb
              - api/control/script.ipynb
              - api/control/seeding.ipynb
              - api/control/signals.ipynb
              - api/control/training_pass.ipynb
          - section: Diagnostics
            contents:
              - api/diagnostics/advice.ipynb
              - api/diagnostics/census.ipynb
              - api/diagnostics/probes.ipynb
              - api/diagnostics/stacks.ipynb
              - api/diagnostics/stragglers.ipynb
              - api/diagnostics/verdict.ipynb
              - api/diagnostics/watch.ipynb
