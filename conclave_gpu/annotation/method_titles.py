"""The display name and the citation of each clustering method."""

METHOD_TITLES = {
    "phenograph": ("PhenoGraph", "Levine et al. 2015"),
    "flowsom": ("FlowSOM", "Van Gassen et al. 2015"),
    "kmeans": ("k-means", "Lloyd 1982"),
    "depeche": ("DEPECHE", "Theorell et al. 2019"),
    "meanshift": ("mean shift",),
    "minibatch_kmeans": ("mini-batch k-means",),
    "agglomerative": ("agglomerative clustering",),
    "birch": ("BIRCH",),
    "spectral": ("spectral clustering",),
    "dbscan": ("DBSCAN",),
    "affinity_propagation": ("affinity propagation",),
}


def get_method_title(method: str) -> str:
    """Return the display name of `method`, or `method` if it has none."""
    return METHOD_TITLES.get(method, (method,))[0]
