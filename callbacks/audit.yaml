# All three callbacks, with checks of the maps themselves. `probelight report xai_history` then makes a page of it.
trainer:
  callbacks+:
    - class_path: probelight.ExplanationMonitor
      init_args:
        probe:
          fixed: 16
          worst:
            class_path: probelight.Probe
            init_args:
              worst: 8
        metrics: [deletion, insertion, randomization, "right_and_wrong:deletion"]
        save_dir: xai_history
        keep: 100
    - class_path: probelight.ShortcutDetector
    - class_path: probelight.RepresentationMonitor
