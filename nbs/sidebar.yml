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
              - api/checkpoint/checkpoint.ipynb
              - api/control/rank_zero.ipynb
              - api/launch/launch.ipynb
              - api/control/lr_find.ipynb
              - api/loop/callback.ipynb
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
              - api/watchdog/watchdog.ipynb
              - api/profiling/memory.ipynb
              - api/profiling/holders.ipynb
              - api/profiling/trace.ipynb
              - api/profiling/timer.ipynb
      - section: Internals
        contents:
          - api/moved.ipynb
          - section: Core
            contents:
              - api/ranks/comm.ipynb
              - api/core/direction.ipynb
              - api/loop/exporting.ipynb
              - api/core/files.ipynb
              - api/core/generators.ipynb
              - api/loop/guard.ipynb
              - api/loop/loaders.ipynb
              - api/core/models.ipynb
              - api/core/names.ipynb
              - api/core/nested.ipynb
              - api/ranks/once.ipynb
              - api/ranks/one_process.ipynb
              - api/core/patching.ipynb
              - api/loop/proxies.ipynb
              - api/ranks/ranks.ipynb
              - api/ranks/rendezvous.ipynb
              - api/loop/roster.ipynb
              - api/loop/run.ipynb
              - api/loop/snapshot.ipynb
              - api/ranks/wire.ipynb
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
              - api/checkpoint/checkpoint_file.ipynb
              - api/control/ending.ipynb
              - api/checkpoint/identity.ipynb
              - api/checkpoint/learner_state.ipynb
              - api/checkpoint/metric_state.ipynb
              - api/checkpoint/packing.ipynb
              - api/launch/relay.ipynb
              - api/checkpoint/saved_fit.ipynb
              - api/control/scored.ipynb
              - api/checkpoint/script.ipynb
              - api/checkpoint/seeding.ipynb
              - api/control/signals.ipynb
              - api/checkpoint/training_pass.ipynb
          - section: Diagnostics
            contents:
              - api/profiling/advice.ipynb
              - api/profiling/census.ipynb
              - api/profiling/probes.ipynb
              - api/watchdog/stacks.ipynb
              - api/profiling/stragglers.ipynb
              - api/watchdog/verdict.ipynb
              - api/watchdog/watch.ipynb
