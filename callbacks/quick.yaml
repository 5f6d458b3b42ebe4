# One forward and one backward pass over 8 samples, and never more than 2% of the training time.
trainer:
  callbacks+:
    - class_path: probelight.ExplanationMonitor
      init_args:
        methods: [saliency]
        probe: 8
        faithfulness: false
        time_budget: 0.02
