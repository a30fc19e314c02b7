website:
  sidebar:
    contents:
      - index.ipynb
      - section: Guides
        contents:
          - guides/metric_differs.ipynb
          - guides/early_stopping_hangs.ipynb
          - guides/curves_out_of_memory.ipynb
          - guides/slow_validation.ipynb
          - guides/memory_grows.ipynb
          - guides/history.ipynb
          - guides/notebook_gpus.ipynb
      - section: Manual
        contents:
          - manual/from_fastai.ipynb
          - manual/how_it_works.ipynb
          - manual/history_format.ipynb
          - manual/benchmarks.ipynb
      - section: Reference
        contents:
          - api/99_all.ipynb
          - api/07_gather.ipynb
          - api/04_merge.ipynb
          - api/05_torch_metric.ipynb
          - api/40_stream.ipynb
          - api/42_counts.ipynb
          - api/44_curves.ipynb
          - api/20_tracker.ipynb
          - api/21_decisions.ipynb
          - api/22_stop.ipynb
          - api/23_lr_find.ipynb
          - api/31_memory.ipynb
          - api/32_timer.ipynb
          - api/33_cache.ipynb
          - api/13_columns.ipynb
          - api/17_logger.ipynb
          - api/15_history.ipynb
          - api/18_plots.ipynb
      - section: Internals
        contents:
          - api/00_nested.ipynb
          - api/01_comm.ipynb
          - api/02_loop.ipynb
          - api/03_shard.ipynb
          - api/06_pool.ipynb
          - api/10_cells.ipynb
          - api/11_rows.ipynb
          - api/12_console.ipynb
          - api/14_sheets.ipynb
          - api/16_store.ipynb
          - api/30_probes.ipynb
          - api/41_tally.ipynb
          - api/43_bins.ipynb
