"""Tests of marker keys, signature parsing and cluster matching."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.annotation.signatures import compute_lineage_accuracy, label_with_starter_signatures
from conclave_gpu import InputError
from conclave_gpu.annotation.marker_aliases import make_marker_key
from conclave_gpu.annotation.matching import match_labels, match_signatures
from conclave_gpu.annotation.positivity import ClusterProfiles
from conclave_gpu.annotation.signatures import STARTER_SIGNATURES_PATH, MarkerRule, read_signatures

PANEL = ["CD3", "CD4", "CD8", "CD20", "PanCK", "Ki67"]
SIGNATURE_CSV = "type,CD3,CD4,CD8,CD20\nT,+,,,\nCD4 T,+,+,-,\nCD8 T,+,-,+,\nB,-,,,+\n"


@pytest.fixture
def signature_parser(tmp_path):
    def parse_signatures(csv_text, panel=PANEL):
        (tmp_path / "signatures.csv").write_text(csv_text, encoding="utf-8")
        return read_signatures(tmp_path / "signatures.csv", panel)

    return parse_signatures


def match_clusters(signatures, *clusters, panel=PANEL):
    """Return the matches of `clusters`, each a string of positive markers, and the skipped types."""
    # An all-negative and an all-positive cluster ensure that every marker has both signs.
    is_positive = np.array([np.isin(panel, markers.split()) for markers in (*clusters, "", " ".join(panel))])
    profiles = ClusterProfiles(6.0 * is_positive, np.full(len(is_positive), 100), np.ones(len(panel)))
    matches_by_method, skipped_types = match_signatures(signatures, {"m": profiles}, panel)
    return matches_by_method["m"][:-2], skipped_types


@pytest.mark.parametrize(
    "spellings",
    [
        ("PD-L1", "pdl1", "175Lu_PD-L1", "CD274", "PD-L1 (Cy5)"),
        ("PanCK", "Pan-Keratin", "pan cytokeratin"),
        ("CD8", "CD8a", "CD8α", "CD8 PerCP-Cy5.5", "Nd146Di_CD8"),
        ("αSMA", "aSMA", "alpha-SMA", "ACTA2"),
        ("Keratin17", "CK17", "KRT-17"),
    ],
)
def test_marker_synonyms_have_same_key(spellings):
    assert len(set(map(make_marker_key, spellings))) == 1


def test_different_markers_have_different_keys():
    names = [
        "CD4",
        "CD45",
        "CD45RA",
        "CD45 RO",
        "CD16",
        "CD16_32",
        "CD11b",
        "CD11c",
        "CK7",
        "PanCK",
        "CD123_CD4",
    ]
    assert len(set(map(make_marker_key, names))) == len(names)


@pytest.mark.parametrize(
    "csv_text",
    [
        "cell type;cd3e;CD4;CD8a;cd-20\nT;1;0;0;0\nCD4 T;1;1;-1;0\nCD8 T;1,0;-1;1;NA\nB;-1;0;0;1\n",
        "Panel\n\n,CD3,CD4,CD8,CD20,notes\nT,pos,,,,any\nCD4 T,+,'+,−,,\n\nCD8 T,+,–,+,,kills\nB,NEG,,,+,\n",
        "id,Cell type,CD3,CD4,CD8,CD20\na,T,+,,,\nb,CD4 T,+,+,-,\nc,CD8 T,+,-,+,\nd,B,-,,,+\n",
        "cell_type,parent,CD3,CD4,CD8,CD20\nT,,+,,,\nCD4 T,T,,+,-,\nCD8 T,T,,-,+,\nB,,-,,,+\n",
        "marker,T,CD4 T,CD8 T,B\nCD3,+,+,+,-\nCD4,,+,-,\nCD8,,-,+,\nCD20,,,,+\n",
        ",,CD3,CD4,CD8,CD20\nall,T,pos,,,\nT,CD4 T,,allpos,allneg,\nT,CD8 T,,neg,anypos,\nall,B,neg,,,pos\n",
    ],
)
def test_alternative_table_formats_parse_identically(signature_parser, csv_text):
    assert signature_parser(csv_text) == signature_parser(SIGNATURE_CSV)
    assert signature_parser(csv_text)["B"] == {
        MarkerRule(False, frozenset(["cd3"])),
        MarkerRule(True, frozenset(["cd20"])),
    }


@pytest.mark.parametrize(
    ("csv_text", "expected_message"),
    [
        ("type,CD3\nT,maybe\n", "CD3 is 'maybe'"),
        ("type,CD3\nT,+\nt,-\n", "twice"),
        ("type,CD3,CD3\nT,+,-\n", "marker CD3 twice"),
        ("type,marker,sign\nT,CD3,+\nB,CD20,+\n", "one column per marker"),
        ("Cell type,markers\nT,CD3\nB,CD20\n", "one column per marker"),
        ("type,GFAP\nGlia,+\n", "none of the run's markers"),
        ("CD3,CD4\n+,+\n", "no cell type"),
        (",,CD3\nall,T,pos\nLymphocyte,B,neg\n", "parent 'Lymphocyte'"),
        (",,CD3\nall,T,pos\nB,A,neg\nA,B,neg\n", "part of a cycle"),
        ("", "none of the run's markers"),
    ],
)
def test_invalid_signature_table_raises_input_error(signature_parser, csv_text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        signature_parser(csv_text)


def test_most_specific_type_matches_and_low_scores_are_unnamed(signature_parser):
    matches, _ = match_clusters(
        signature_parser(SIGNATURE_CSV), "CD3 CD4", "CD3 CD8 Ki67", "CD3", "CD20", "PanCK", "CD4"
    )
    assert [match.name for match in matches] == ["CD4 T", "CD8 T", "T", "B", "", ""]
    assert matches[0].score > 0.9
    assert matches[0].runner_up == "T"


def test_tied_match_is_unnamed_and_reports_both_types(signature_parser):
    (match,), _ = match_clusters(signature_parser("type,CD20,PanCK\nB,+,\nTumour,,+\n"), "CD20 PanCK")
    assert (match.name, {match.best_match, match.runner_up}) == ("", {"B", "Tumour"})


def test_missing_marker_skips_only_dependent_types(signature_parser):
    csv_text = "type,CD45,CD3,CD4,FoxP3,CD138\nCD4 T,+,+,+,,\nTreg,+,+,+,+,\nPlasma,+,,,,+\n"
    matches, skipped_types = match_clusters(signature_parser(csv_text), "CD3 CD4", "CD20")
    assert ([match.name for match in matches], skipped_types) == (["CD4 T", ""], ["Treg", "Plasma"])


@given(st.permutations(PANEL), st.integers(0, 99))
def test_matching_is_invariant_to_marker_order_and_scale(panel, seed):
    rng, starter = np.random.default_rng(seed), read_signatures(STARTER_SIGNATURES_PATH, PANEL)
    medians, sizes = 6.0 * (rng.random((12, 6)) < 0.3) + rng.normal(0, 0.3, (12, 6)), np.full(12, 50)
    order, gains = [PANEL.index(marker) for marker in panel], rng.uniform(0.1, 9, 6)
    expected = match_signatures(starter, {"m": ClusterProfiles(medians, sizes, np.ones(6))}, PANEL)[0]["m"]
    rescaled_profiles = ClusterProfiles(medians[:, order] * gains + 3, sizes, gains)
    actual = match_signatures(starter, {"m": rescaled_profiles}, panel)[0]["m"]
    assert [match.name for match in expected] == [match.name for match in actual]


def test_sparse_or_tied_labels_leave_cluster_unnamed():
    clusters, labels = (
        np.repeat([0, 0, 1, 2, 2], [90, 10, 2, 20, 20]),
        np.repeat([0, 1, 0, 0, 1], [90, 10, 2, 20, 20]),
    )
    matches = match_labels(clusters, np.full(4, 1000), labels, ["T", "B"])
    assert [match.name for match in matches] == ["T", "", "", ""]
    assert (matches[0].score, matches[0].runner_up, matches[0].runner_up_score) == (0.9, "B", 0.1)


def test_starter_table_declares_it_is_model_written(conclave):
    assert "Model-written" in conclave("signatures").output.splitlines()[0]


def test_starter_table_identifies_blood_lineages(public_data, tmp_path):
    cells = label_with_starter_signatures(public_data / "labelled", "mem_pbmc_cytof", tmp_path / "run")
    assert len(cells) == len(pd.read_parquet(tmp_path / "run/cells.parquet"))
    assert compute_lineage_accuracy(cells)["correct"] >= 0.85
