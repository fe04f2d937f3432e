"""Canonical keys for the spellings and synonyms of marker names."""

import re

from conclave_gpu.core.strings import casefold_name

# The first word of a line is the key. A line lists names of the same molecule, not markers of a cell type.
_SYNONYMS = """
cd3 cd3e cd3epsilon cd3d
cd8 cd8a cd8alpha
cd11b itgam mac1
cd11c itgax
cd15 ssea1 lewisx
cd16 fcgr3a cd16a
cd20 ms4a1
cd21 cr2
cd25 il2ra
cd31 pecam pecam1
cd45 ptprc lca
cd56 ncam ncam1
cd64 fcgr1a
cd66b ceacam8
cd115 csf1r
cd117 ckit kit
cd123 il3ra
cd138 syndecan1 sdc1
cd161 nk11 klrb1
cd206 mrc1
cd209 dcsign
cd303 bdca2
cd317 bst2 pdca1 120g8
b220 cd45r
bcatenin betacatenin ctnnb1
collageniv collagen4 coliv col4
ecadherin ecad cdh1 cd324
epcam cd326
f480 adgre1 emr1
fceri fcer1 fcer1a fceria
granzymeb gzmb grzb
hladr mhcii mhc2 mhcclassii hladrdpdq hladpdqdr hlaii iaie
iba1 aif1
ki67 mki67
melana mart1 mlana
mpo myeloperoxidase
nkp46 cd335 ncr1
panck pankeratin pancytokeratin keratin cytokeratin ck ae1ae3 pankrt
pd1 cd279 pdcd1
pdl1 cd274
podoplanin pdpn d240
siglecf cd170
sma asma alphasma smaa acta2 smoothmuscleactin alphasmoothmuscleactin
tcrb tcrab tcrbeta tcralphabeta
tcrgd tcryd gdtcr tcrgammadelta
tryptase mastcelltryptase tpsab1
vimentin vim
vwf vonwillebrandfactor
"""
_KEY_BY_SYNONYM = {name: line.split()[0] for line in _SYNONYMS.splitlines() for name in line.split()}
_GREEK_TO_LATIN = str.maketrans("αβγδε", "abgde")
_METALS = "y|pd|rh|cd|in|la|ce|pr|nd|sm|eu|gd|tb|dy|ho|er|tm|yb|lu|ir|pt|bi"
_DYES = r"fitc|pe|apc|percp|cy\d|(?:bv|buv|bb|af|alexa ?(?:fluor)?|opal) ?\d{3}"
_CONJUGATE_PATTERN = re.compile(
    rf"\(.*?\)|^(?:\d{{2,3}}(?:{_METALS})|(?!cd)(?:{_METALS})\d{{3}})(?:di)?[ _-]"
    rf"|[ _-](?:\d{{2,3}}(?:{_METALS})|(?!cd)(?:{_METALS})\d{{3}})(?:di)?$|[ _-](?:{_DYES})\b.*"
)


def make_marker_key(name: str) -> str:
    """Return the key of the marker `name`, ignoring case, punctuation, metal tag and dye.

    For example, "175Lu_PD-L1", "pdl1" and "CD274" have the same key.
    """
    stripped_name = _CONJUGATE_PATTERN.sub("", casefold_name(name)).strip() or casefold_name(name)
    key = re.sub(r"[\W_]", "", stripped_name.translate(_GREEK_TO_LATIN))
    return _KEY_BY_SYNONYM.get(key) or re.sub(r"^(cytokeratin|keratin|krt)(?=\d)", "ck", key)
