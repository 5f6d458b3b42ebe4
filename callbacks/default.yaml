# Grad-CAM, saliency and SHAP on 16 samples, at every validation.
trainer:
  callbacks+:
    - class_path: probelight.ExplanationMonitor
