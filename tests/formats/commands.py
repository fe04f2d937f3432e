"""The commands that write each result type from `inputs/`, with the release and with the current code."""

import shlex

import anndata
import pandas as pd

from tests.formats.inputs import MARKERS

_CELLS = "inputs/cells.csv --set phenograph.n_neighbors=15 --set template_size=40"
_IMAGES = "inputs/images --masks inputs/masks"
_PANEL = "inputs/images --panel inputs/panel.csv"
CLUSTER = f"cluster {_CELLS} --gate 'CD45>0.2'"

COMMANDS = {
    "clustered": [f"{CLUSTER} --out clustered"],
    "run": [
        f"{CLUSTER} --out run",
        "annotate run --from-column truth",
        "label run",
        "merge run --table inputs/hierarchy.csv",
        "subcluster run --type Tumour --markers PanCK,SMA,CD68 --no-report",
    ],
    "applied": ["apply run inputs/new_cells.csv --out applied"],
    "paper": [f"run {_CELLS} --preset paper --out paper"],
    "forest": [f"run {_CELLS} --classify forest --normalize minmax --methods kmeans,flowsom --out forest"],
    "flowsom": ["flowsom inputs/cells.csv --grid 4x4 --metaclusters 6 --cofactor 5 --scale --out flowsom"],
    "mapped": ["flowsom inputs/new_cells.csv --model flowsom --plots none --out mapped"],
    "tune": ["tune inputs/cells.csv --grid 3x3 --alpha 0.05,0.01 --rlen 1,2,5 --repeats 2 --out tune"],
    "study": [
        "benchmark dummy6 --cells 400 --voters kmeans,kmeans+flowsom --classify neighbours --out study"
    ],
    "simulated": [
        "simulate dummy6 --cells 200 --noise 0.1 --out simulated/dummy6.csv",
        "simulate tissue --cells 200 --out simulated/tissue.csv",
    ],
    "features": ["features inputs/patient_cells.csv --set neighbourhoods=3 --out features"],
    "outcomes": [
        "associate features --outcomes inputs/outcomes.csv --set repeats=2 --set permutations=5"
        " --out outcomes"
    ],
    "quantified": [f"quantify {_IMAGES} --out quantified"],
    "pixie": [f"pixie {_IMAGES} --settings inputs/imaging.yaml --out pixie"],
    "compensated": [f"mibi compensate {_PANEL} --matrix inputs/matrix.csv --out compensated"],
    "calibrated": ["mibi calibrate inputs/sweep --out calibrated"],
    "normalized": [
        f"mibi normalize {_PANEL} --pulse-heights inputs/pulse_heights --curve calibrated/norm_func.json"
        " --out normalized"
    ],
    "mibi_qc": ["mibi qc inputs/images --controls Tonsil --out mibi_qc"],
}
"""Command lines by output directory, in dependency order."""


def run_commands(conclave, directory):
    for command in COMMANDS[directory]:
        conclave(*shlex.split(command))


def save_estimators():
    """Write `estimators/`, with each model's output for the new cells, and an AnnData with results."""
    from conclave_gpu import Conclave, FlowSOM, tl

    cells = pd.read_csv("inputs/cells.csv")
    new_cells = pd.read_csv("inputs/new_cells.csv")
    estimator = Conclave(settings={"template_size": 40, "parameters": {"phenograph": {"n_neighbors": 15}}})
    estimator.fit(cells[MARKERS], samples=cells["sample"])
    estimator.save("estimators/conclave")
    labels = estimator.predict_table(new_cells[MARKERS], samples=new_cells["sample"])
    labels.to_parquet("estimators/conclave.parquet")
    flowsom = FlowSOM(6, grid=(4, 4), algorithm="online", rlen=5).fit(cells[MARKERS].dropna())
    flowsom.save("estimators/flowsom.json")
    metaclusters = flowsom.predict(new_cells[MARKERS].dropna())
    pd.DataFrame({"metacluster": metaclusters}).to_parquet("estimators/flowsom.parquet")
    complete = cells.dropna().rename(index=str)
    adata = anndata.AnnData(complete[MARKERS], obs=complete[["sample"]])
    adata.obsm["spatial"] = complete[["x", "y"]].to_numpy()
    tl.conclave(adata, sample_key="sample")
    tl.flowsom(adata, grid=(4, 4), n_clusters=6)
    adata.write_h5ad("estimators/cells.h5ad")
