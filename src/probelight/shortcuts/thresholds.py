"""The effects at which a finding is reported. They were fixed on the benchmark's tuning runs."""

# Outside what the user expects, any clear effect is a finding.
DECLARED = 0.1
# So is one of a cue that gives a class away in the data.
BLIND = 0.1
# A repeated mark, or a column that restates the label, is unlikely to be a real feature.
TELLTALE = 0.15
# Real features can be small and decisive: in two-class tasks, a window of 6% took up to 0.7 of the probability.
WINDOW = 0.8
# Patches that are not alike. Those of real objects, pasted on other classes, gained up to 0.35.
PASTED = 0.45
COLUMN = 0.5
TOKENS = 0.5
