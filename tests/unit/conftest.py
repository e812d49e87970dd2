import os
from pathlib import Path

import pytest
import torch
from platformdirs import user_cache_path

# pytester moves the home folder, and the kernels would be built again in each new one.
os.environ.setdefault("HALFPROOF_CACHE", str(user_cache_path("halfproof")))

# Resolved now, because it may be relative and some tests change directory.
SHARED_DATA = (
    Path(os.environ["HALFPROOF_DATA"]).resolve() if os.environ.get("HALFPROOF_DATA") else None
)


@pytest.fixture(autouse=True)
def same_random_numbers():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_data():
    if SHARED_DATA is None:
        pytest.skip("set HALFPROOF_DATA to the folder of public data files")
    return SHARED_DATA
