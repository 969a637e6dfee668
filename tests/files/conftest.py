import numpy as np
import pytest
import scipy.io

import jaxopt_rl as rl
from tests.files.matlab import save_v73

# The cycle 0, 1, 2, which is worth 15 in eight steps, and 5 if it ends in state 2.
CYCLE = {"P": np.roll(np.eye(3), 1, 1)[:, None], "R": np.array([[-1.0], [6], [0]])}
LAST = np.arange(3) == 2
EIGHT = {"horizon": 8, "layout": "sas"}


@pytest.fixture(params=["npz", "v7", "v7.3"])
def load_arrays(request, tmp_path):
    """Save these arrays, and load them with these options. `first` is the first index."""

    def load(arrays, **options):
        path = tmp_path / f"model.{'npz' if request.param == 'npz' else 'mat'}"
        if request.param == "npz":
            np.savez(path, **arrays)
        elif request.param == "v7":
            scipy.io.savemat(path, arrays)
        else:
            save_v73(path, **arrays)
        return rl.load_mdp(path, **options)

    load.first = int(request.param != "npz")
    return load


def table(folder, *rows, header="state,action,next_state,probability,reward", **options):
    (folder / "model.csv").write_text("\n".join([header, *rows]))
    return rl.load_mdp(folder / "model.csv", **options)
