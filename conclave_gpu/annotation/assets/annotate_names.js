// Annotation state: cluster names, the consensus vote, suggestions and the undo history.

const METHODS = DATA.methods;
const N_CELLS = DATA.cells.sample.length;
// Under balanced sampling, a cell represents several cells of the cohort, and counts are sums of weights.
const IS_WEIGHTED = "weights" in DATA;
const WEIGHTS = DATA.weights ?? new Float32Array(N_CELLS).fill(1);
const TOTAL_WEIGHT = sum(WEIGHTS);
const CLUSTERS = [];
for (const [methodIndex, method] of METHODS.entries()) {
  method.clusters = method.sizes.map((size, id) => {
    const savedName = method.sheet.annotation[id];
    const automaticName = method.sheet.automatic[id];
    return {
      method,
      methodIndex,
      id,
      size,
      savedName,
      name: savedName,
      automaticName,
      savedAutomaticName: automaticName,
      namedBy: method.sheet.named_by[id],
      // The source of `name` if it is an accepted suggestion, so that the methods paragraph can credit it.
      suggestedBy: method.sheet.suggestion[id] === savedName ? method.sheet.suggested_by[id] : "",
      downloadedNames: [],
      overlaps: new Map(),
      displayedCount: 0,
    };
  });
  CLUSTERS.push(...method.clusters);
}

// Cells that are in the same cluster under every method have the same votes, so they are counted as a group.
function groupCellsByClusters() {
  const groups = new Map();
  for (let cell = 0; cell < N_CELLS; cell++) {
    const key = METHODS.map(({ ids }) => ids[cell]).join();
    if (!groups.has(key)) {
      groups.set(key, { clusters: METHODS.map(({ ids, clusters }) => clusters[ids[cell]]), count: 0 });
    }
    groups.get(key).count += WEIGHTS[cell];
  }
  return [...groups.values()];
}

const CELL_GROUPS = groupCellsByClusters();
const incrementCount = (counts, key, increment) => counts.set(key, (counts.get(key) ?? 0) + increment);
const sortByCount = (counts) => sortDescending(counts, ([, count]) => count);
for (const { clusters, count } of CELL_GROUPS) {
  for (const cluster of clusters) {
    cluster.displayedCount += count;
    for (const other of clusters) if (other !== cluster) incrementCount(cluster.overlaps, other, count);
  }
}

const normalizeWhitespace = (name) => name.trim().replace(/\s+/g, " ");

// As in `conclave label`, the key ignores case, whitespace and dash variants, and is empty for "Unknown".
function makeLabelKey(name) {
  const key = normalizeWhitespace(name.normalize("NFKC")).toLowerCase().replace(/[−–‐]/g, "-");
  return key === "unknown" ? "" : key;
}

// A name maps to a different type after `conclave merge`, or if a subtype is prefixed with its parent type.
const RENAMES = new Map(DATA.renames.map(([name, type]) => [makeLabelKey(name), type]));
const getTypeKey = (key) => (RENAMES.has(key) ? makeLabelKey(RENAMES.get(key)) : key);
const hasManualName = (cluster) => cluster.name !== cluster.automaticName;

// The names in use, by label key.
let vocabulary = new Map();
const UNNAMED_COLOR = "#dedede";
const getClusterColor = (cluster) => vocabulary.get(cluster.key)?.color ?? UNNAMED_COLOR;

// Rebuild `vocabulary`, and set the `key` and `typeKey` of every cluster.
function updateVocabulary() {
  vocabulary = new Map();
  for (const cluster of CLUSTERS) {
    const key = makeLabelKey(cluster.name);
    const typeKey = getTypeKey(key);
    Object.assign(cluster, { key, typeKey });
    if (!key) continue;
    if (!vocabulary.has(key)) {
      vocabulary.set(key, { name: normalizeWhitespace(cluster.name), key, typeKey, clusters: [] });
    }
    vocabulary.get(key).clusters.push(cluster);
  }
  const typeKeys = [...new Set(CLUSTERS.map(({ typeKey }) => typeKey))].filter(Boolean).sort();
  for (const entry of vocabulary.values()) {
    entry.color = DATA.palette[typeKeys.indexOf(entry.typeKey) % DATA.palette.length] ?? UNNAMED_COLOR;
  }
}

// Set the `consensusCount` of every cluster, and return the cell counts with a consensus and with a conflict.
function countVotes() {
  for (const cluster of CLUSTERS) cluster.consensusCount = 0;
  const result = { consensusCount: 0, conflictCount: 0, conflicts: [] };
  for (const group of CELL_GROUPS) {
    const votes = new Map();
    for (const { typeKey } of group.clusters)
      if (typeKey || DATA.blanksVote) incrementCount(votes, typeKey, 1);
    const [[winner, winnerVotes] = [], [, runnerUpVotes = 0] = []] = sortByCount(votes);
    if (winner && winnerVotes > runnerUpVotes && winnerVotes >= DATA.votes) {
      result.consensusCount += group.count;
      for (const cluster of group.clusters)
        if (cluster.typeKey === winner) cluster.consensusCount += group.count;
    } else if (votes.size - votes.has("") > 1) {
      result.conflictCount += group.count;
      result.conflicts.push(group);
    }
  }
  return result;
}

// Return the source of the matches of `method`. A manual row may retain the source of an earlier match.
function getMatchSource({ sheet }) {
  const currentSources = sheet.named_by.filter((_, id) => sheet.annotation[id] === sheet.automatic[id]);
  return [...currentSources, ...sheet.named_by].find(Boolean) ?? "signatures";
}

// Return suggested names for `cluster`, by priority: the manual name of overlapping clusters, the match from
// `conclave annotate`, the starter signature, the highest markers.
function getSuggestions(cluster) {
  const { method, id } = cluster;
  const overlapCounts = new Map();
  const methodIndices = new Set();
  for (const [other, count] of cluster.overlaps) {
    if (!other.key || !hasManualName(other)) continue;
    incrementCount(overlapCounts, other.key, count);
    methodIndices.add(other.methodIndex);
  }
  const suggestions = [];
  const [[key, count] = []] = sortByCount(overlapCounts);
  const fraction = count / (cluster.displayedCount * methodIndices.size);
  if (fraction > 0.5) {
    const reason = `your name for ${formatPercent(fraction, 0)} of these cells`;
    const { name } = vocabulary.get(key);
    suggestions.push({ name, reason, source: "overlap", isConfident: true, isManual: true });
  }
  const { best_match: bestMatches, match_score: matchScores, runner_up: runnersUp } = method.sheet;
  const isMatchAccepted = bestMatches[id] === cluster.savedAutomaticName;
  const matchSource = getMatchSource(method);
  suggestions.push(
    {
      name: isMatchAccepted && bestMatches[id],
      reason: `best match, score ${matchScores[id]}`,
      source: matchSource,
      isConfident: true,
    },
    {
      name: method.starter[id],
      reason: "model-written starter signatures",
      source: "starter",
      isConfident: !bestMatches.some(Boolean),
    },
    { name: method.byMarkers[id], reason: "its highest markers", source: "markers" },
    { name: bestMatches[id], reason: `doubtful match, score ${matchScores[id]}`, source: matchSource },
    { name: runnersUp[id], reason: "runner-up", source: matchSource },
  );
  return suggestions.filter(
    ({ name }, index) => name && suggestions.findIndex((other) => other.name === name) === index,
  );
}

const MAX_COMPLETIONS = 7;

// Return names that contain `text`: manual names first, then automatic names, then suggestions.
function getCompletions(text, excludedClusters) {
  const otherClusters = CLUSTERS.filter((cluster) => !excludedClusters.has(cluster));
  const candidates = [
    ...sortDescending(otherClusters, (cluster) => +hasManualName(cluster)).map(({ name }) => name),
    ...METHODS.flatMap((method) => [...method.sheet.best_match, ...method.starter]),
  ];
  const query = makeLabelKey(text);
  const matches = new Map();
  for (const name of query ? new Set(candidates) : []) {
    const key = makeLabelKey(name);
    if (key.includes(query) && !matches.has(key)) matches.set(key, normalizeWhitespace(name));
  }
  if (matches.has(query)) return [];
  const sortedMatches = sortDescending(matches, ([key]) => +key.startsWith(query));
  return sortedMatches.slice(0, MAX_COMPLETIONS).map(([, name]) => name);
}

const createSnapshot = () =>
  CLUSTERS.map(({ name, automaticName, namedBy, suggestedBy }) => ({
    name,
    automaticName,
    namedBy,
    suggestedBy,
  }));
const undoStack = [];
const redoStack = [];

// Apply `changes`.
// With `coalesce`, merge them into the last undo step, so that one undo reverts a typed name.
function renameClusters(changes, { coalesce = false } = {}) {
  if (!coalesce) undoStack.push(createSnapshot());
  redoStack.length = 0;
  for (const { cluster, name, ...fields } of changes) {
    const { automaticName = cluster.automaticName, namedBy = cluster.namedBy, suggestedBy = "" } = fields;
    Object.assign(cluster, { name, automaticName, namedBy, suggestedBy, isEdited: true });
  }
  handleNamesChanged();
}

// Push the current names onto `targetStack`, and restore those popped from `sourceStack`.
function restoreSnapshot(sourceStack, targetStack) {
  if (!sourceStack.length) return;
  targetStack.push(createSnapshot());
  sourceStack.pop().forEach((names, index) => Object.assign(CLUSTERS[index], names));
  handleNamesChanged();
}
