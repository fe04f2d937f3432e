// Cohort-level figures. `sample`, `type` and `method` are indices into SAMPLES, TYPE_NAMES and METHODS.

const {
  samples: SAMPLES,
  types: TYPE_NAMES,
  colours: TYPE_COLORS,
  totals: TYPE_COUNTS,
  methods: METHODS,
} = DATA;
const UNKNOWN_TYPE = TYPE_COUNTS.length - 1;
// Types with at least one cell, by descending count, with Unknown last.
const PRESENT_TYPES = sortDescending(range(TYPE_COUNTS.length), (type) =>
  type === UNKNOWN_TYPE ? 0.5 : TYPE_COUNTS[type],
).filter((type) => TYPE_COUNTS[type]);
const FLAGGED_SAMPLES = range(SAMPLES.name.length).filter((sample) => SAMPLES.reason[sample]);
const MAX_AGREEMENT_ROWS = 16;
const MAX_OVERLAP_CLUSTERS = 120;
const getTypeCategory = (type) => ({ name: TYPE_NAMES[type], color: TYPE_COLORS[type] });

// For each sample, a map from type to row index in DATA.byType.
const TYPE_ROW_INDICES = SAMPLES.name.map(() => new Map());
DATA.byType.sample.forEach((sample, row) => TYPE_ROW_INDICES[sample].set(DATA.byType.cell_type[row], row));
const getCellCount = (sample, type) => DATA.byType.n_cells[TYPE_ROW_INDICES[sample].get(type)] ?? 0;
const ANALYZED_COUNTS = TYPE_ROW_INDICES.map((rows) =>
  sum([...rows.values()].map((row) => DATA.byType.n_cells[row])),
);
const getTypeFraction = (sample, type) => getCellCount(sample, type) / ANALYZED_COUNTS[sample];

// Render in `container` a legend whose buttons filter `types` and call `onChange`. Return a function from a
// type to its colour, or to null while the type is filtered out.
function renderTypeLegend(container, types, onChange, getFraction) {
  const selectedTypes = (container.selectedTypes ??= new Set());
  for (const type of selectedTypes) if (!types.includes(type)) selectedTypes.delete(type);
  const buttons = types.map((type) => {
    const toggleType = ({ currentTarget }) => {
      if (!selectedTypes.delete(type)) selectedTypes.add(type);
      currentTarget.ariaPressed = selectedTypes.has(type);
      onChange();
    };
    return createHtml(
      "button",
      { onclick: toggleType, tooltip: TYPE_NAMES[type], "aria-pressed": selectedTypes.has(type) },
      createSwatch(TYPE_COLORS[type]),
      createHtml("span", { class: "clip" }, TYPE_NAMES[type]),
      getFraction && createHtml("span", { class: "number" }, formatPercent(getFraction(type))),
    );
  });
  setChildren(container, createHint("Click types to see them alone."), buttons);
  return (type) => (!selectedTypes.size || selectedTypes.has(type) ? TYPE_COLORS[type] : null);
}

function renderSummary() {
  const analyzedCount = sum(TYPE_COUNTS);
  const labeledCount = analyzedCount - TYPE_COUNTS[UNKNOWN_TYPE];
  const meanConfidence =
    sum(ANALYZED_COUNTS.map((count, sample) => count * SAMPLES.mean_confidence[sample] || 0)) / analyzedCount;
  const unanimousCount = sum(
    DATA.agreeing.filter((_, combination) => DATA.agreement.every((mask) => mask[combination])),
  );
  const createMetric = (value, label, className = "") =>
    createHtml("div", {}, createHtml("b", { class: className }, value), label);
  setChildren(
    getElement("summary-metrics"),
    createMetric(formatInteger(labeledCount), `of ${formatInteger(DATA.cells)} cells labelled`),
    createMetric(PRESENT_TYPES.filter((type) => type !== UNKNOWN_TYPE).length, "cell types"),
    createMetric(formatFixed(meanConfidence), "mean confidence, from 0 to 1"),
    METHODS.length > 1 &&
      createMetric(formatPercent(unanimousCount / labeledCount, 0), "backed by every method"),
    createMetric(
      FLAGGED_SAMPLES.length,
      `of ${formatCount(SAMPLES.name.length, "sample")} flagged`,
      FLAGGED_SAMPLES.length ? "alert" : "",
    ),
  );
  const rows = PRESENT_TYPES.map((type) => [
    createHtml(
      "td",
      { class: "clip", tooltip: TYPE_NAMES[type] },
      createSwatch(TYPE_COLORS[type]),
      TYPE_NAMES[type],
    ),
    createTableCell(formatInteger(TYPE_COUNTS[type]), "number"),
    createTableCell(formatPercent(TYPE_COUNTS[type] / DATA.cells), "number"),
    createTableCell(createBar(TYPE_COUNTS[type] / getMaximum(TYPE_COUNTS), TYPE_COLORS[type]), "bar-cell"),
  ]);
  const excludedCount = DATA.cells - analyzedCount;
  setChildren(
    getElement("totals"),
    createTable([], rows),
    excludedCount > 0 &&
      createHint(`Not analysed (gated out, or without values): ${formatCount(excludedCount, "cell")}.`),
  );
}

// DATA.agreeing counts cells per combination of methods; DATA.agreement[method][combination] is membership.
function renderAgreement() {
  const totalCount = sum(DATA.agreeing);
  const createFractionCells = (fraction) => [
    createTableCell(formatPercent(fraction), "number"),
    createTableCell(createBar(fraction), "bar-cell"),
  ];
  const combinationRows = DATA.agreeing.slice(0, MAX_AGREEMENT_ROWS).map((count, combination) => {
    const agreeingMethods = METHODS.filter((_, method) => DATA.agreement[method][combination]);
    const isUnanimous = agreeingMethods.length > 1 && agreeingMethods.length === METHODS.length;
    const label = isUnanimous ? "All methods" : agreeingMethods.join(" + ");
    return [
      createTableCell(label || "None"),
      createTableCell(formatInteger(count), "number"),
      createFractionCells(count / totalCount),
    ];
  });
  const methodRows = METHODS.map((name, method) => {
    const count = sum(DATA.agreeing.filter((_, combination) => DATA.agreement[method][combination]));
    return [createTableCell(name), createFractionCells(count / totalCount)];
  });
  const omittedCount = DATA.agreeing.length - combinationRows.length;
  setChildren(
    getElement("agreement"),
    createTable([], combinationRows),
    omittedCount > 0 && createHint(`Not shown: ${formatCount(omittedCount, "rarer combination")}.`),
    createHtml("h3", {}, "How often each method gives the consensus type"),
    createTable([], methodRows),
  );
}

function renderEmbedding({ types, total, ...points }) {
  const view = new ScatterView(points);
  const getTypeColor = renderTypeLegend(getElement("embedding-legend"), PRESENT_TYPES, () =>
    view.requestRedraw(),
  );
  const canvas = view.createCanvas({
    getColor: (cell) => getTypeColor(types[cell]),
    getTooltip: (cell) => TYPE_NAMES[types[cell]],
    radiusFactor: 0.25,
    label: "Embedding",
  });
  setChildren(getElement("embedding"), canvas);
  setChildren(
    getElement("embedding-cell-count"),
    types.length < total && `${formatInteger(types.length)} (thinned for display) of `,
    `the ${formatInteger(total)}`,
  );
}

// Return the largest clusters of `method` as chart categories, sorted by name.
function getClusterCategories(method) {
  const { clusters } = DATA;
  const makeLabelKey = (name) => name.toLowerCase().split(/\s+/).join(" ");
  const rows = range(clusters.method.length).filter((row) => clusters.method[row] === method);
  const categories = rows.slice(0, MAX_OVERLAP_CLUSTERS).map((row, id) => {
    const key = makeLabelKey(clusters.annotation[row]);
    const type = TYPE_NAMES.findIndex((name) => makeLabelKey(name) === key);
    const color = TYPE_COLORS[type] ?? TYPE_COLORS[UNKNOWN_TYPE];
    return {
      id,
      key,
      color,
      size: (clusters.estimated_cells ?? clusters.n_cells)[row],
      name: `${clusters.annotation[row] || "unnamed"} · ${id}`,
    };
  });
  return categories.sort((a, b) => a.key.localeCompare(b.key));
}

function renderOverlaps(rowMethod, columnMethod) {
  const { overlaps } = DATA;
  const rows = getClusterCategories(rowMethod);
  const columns = getClusterCategories(columnMethod);
  const overlapCounts = new Map();
  const formatOverlap = (count) =>
    `${DATA.embedding?.isWeighted ? "About " : ""}${formatCount(Math.round(count), "cell")}`;
  (overlaps.estimated_cells ?? overlaps.n_cells).forEach((count, index) => {
    if (overlaps.first[index] !== rowMethod || overlaps.second[index] !== columnMethod) return;
    overlapCounts.set(`${overlaps.first_cluster[index]} ${overlaps.second_cluster[index]}`, count);
  });
  const layout = { left: measureLabelMargin(rows), columnWidth: 22, rowHeight: 15 };
  const chart = createMatrixChart(rows, columns, layout, (rowIndex, columnIndex, bounds) => {
    const [row, column] = [rows[rowIndex], columns[columnIndex]];
    const count = overlapCounts.get(`${row.id} ${column.id}`);
    const colorScale = row.key === column.key ? BLUE_SCALE : ORANGE_SCALE;
    const getTooltip = () =>
      [
        `${METHODS[rowMethod]}: ${row.name}`,
        `${METHODS[columnMethod]}: ${column.name}`,
        `${formatOverlap(count)}, ${formatPercent(count / row.size)} of the row`,
      ].join("\n");
    return (
      count > 0.01 * row.size &&
      createHeatmapCell(bounds, colorScale.getColor(0.1 + (0.75 * count) / row.size), getTooltip)
    );
  });
  const isTruncated = Math.max(rows.length, columns.length) === MAX_OVERLAP_CLUSTERS;
  setChildren(
    getElement("overlaps"),
    chart,
    isTruncated && createHint(`Only the ${MAX_OVERLAP_CLUSTERS} largest clusters of a method are shown.`),
  );
}

function renderMarkerHeatmap({ types, names, medians, shades: scaledMedians, cells: cellCount }) {
  const rows = types.map(getTypeCategory);
  const columns = names.map((name) => ({ name }));
  const left = measureLabelMargin(rows);
  const columnWidth = Math.max(
    16,
    Math.min(34, (getElement("markers").clientWidth - left - 10) / names.length),
  );
  const layout = { left, columnWidth, rowHeight: 20 };
  const chart = createMatrixChart(rows, columns, layout, (rowIndex, columnIndex, bounds) => {
    const index = rowIndex * names.length + columnIndex;
    const tooltip = `${rows[rowIndex].name}\n${names[columnIndex]}: median ${formatFixed(medians[index])}`;
    return createHeatmapCell(bounds, BLUE_SCALE.getColor(scaledMedians[index]), tooltip);
  });
  setChildren(getElement("markers"), chart);
  setChildren(getElement("marker-legend"), BLUE_SCALE.createLegend("Lowest type", "highest"));
  setChildren(getElement("marker-cell-count"), formatInteger(cellCount));
}

renderSummary();
renderAgreement();
renderMarkerHeatmap(DATA.markers);
if (DATA.embedding) renderEmbedding(DATA.embedding);
if (DATA.overlaps) {
  const methodPairs = range(METHODS.length).flatMap((second) =>
    range(second).map((first) => [first, second]),
  );
  const labels = methodPairs.map(
    ([first, second]) => `${METHODS[first]} (rows), ${METHODS[second]} (columns)`,
  );
  setOptions(getElement("method-pair"), labels);
  getElement("method-pair").onchange = ({ target }) => renderOverlaps(...methodPairs[target.value]);
  renderOverlaps(...methodPairs[0]);
}
