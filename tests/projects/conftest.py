import os

# Before any library is imported. No test here needs the network.
os.environ.update(
    LIGHTLY_DID_VERSION_CHECK="True",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    NO_ALBUMENTATIONS_UPDATE="1",
    PROJ_NETWORK="OFF",
    MPLBACKEND="Agg",
)

import pytest

pytest.register_assert_rewrite("tests.projects.watching")
