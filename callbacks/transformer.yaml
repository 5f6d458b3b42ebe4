# For vision and text transformers whose layers all attend among the same tokens.
trainer:
  callbacks+:
    - class_path: probelight.ExplanationMonitor
      init_args:
        methods:
          - attention
          - attention_rollout
          - attention_relevance
          - class_path: probelight.methods.IntegratedGradients
            init_args:
              steps: 32
