// Figures with one column per sample. They use the same sort order and pagination.

const compareNatural = new Intl.Collator("en", { numeric: true }).compare;
const SORT_ORDERS = {
  "flagged first, then by disagreement": (samples) =>
    sortDescending(
      samples,
      (sample) => (SAMPLES.reason[sample] ? 1000 : 0) + (SAMPLES.disagreement_pct[sample] || 0),
    ),
  "lowest confidence first": (samples) =>
    sortDescending(samples, (sample) => -SAMPLES.mean_confidence[sample]),
  "highest JSD first": (samples) => sortDescending(samples, (sample) => SAMPLES.jsd[sample]),
  "by name": (samples) => samples.sort((a, b) => compareNatural(SAMPLES.name[a], SAMPLES.name[b])),
};
const TYPE_CATEGORIES = PRESENT_TYPES.map(getTypeCategory);
const LEFT_MARGIN = Math.max(measureLabelMargin(TYPE_CATEGORIES), 110);
const PLOT_WIDTH = Math.max(400, getElement("samples").clientWidth - Math.max(LEFT_MARGIN, 370) - 10);
const PAGE_SIZE = Math.floor(PLOT_WIDTH / 17);
const MAX_FLAGGED_ROWS = 500;
const pagination = { orderIndex: 0, offset: 0 };

// Return a link to the tissue map of `sample`, or its name if there are no coordinates.
function createSampleLink(sample) {
  const name = SAMPLES.name[sample];
  if (!DATA.tissue) return name;
  return createHtml(
    "button",
    { class: "link clip", onclick: () => navigateToSample(sample), tooltip: "Show its tissue" },
    name,
  );
}

function renderPagers(sampleCount) {
  const updatePagination = (changes) => renderSamplePage(Object.assign(pagination, changes));
  const createPageButton = (label, offset) => {
    const button = createHtml("button", { onclick: () => updatePagination({ offset }) }, label);
    button.disabled = offset < 0 || offset >= sampleCount;
    return button;
  };
  const { orderIndex, offset } = pagination;
  const pageEnd = Math.min(offset + PAGE_SIZE, sampleCount);
  const rangeLabel = `${offset + 1}–${pageEnd} of ${formatInteger(sampleCount)}`;
  for (const pager of document.querySelectorAll(".pager")) {
    const select = createHtml("select", {
      onchange: ({ target }) => updatePagination({ orderIndex: +target.value, offset: 0 }),
      "aria-label": "Order of samples",
    });
    setOptions(select, Object.keys(SORT_ORDERS));
    select.value = orderIndex;
    const pageControls = sampleCount > PAGE_SIZE && [
      createPageButton("◀", offset - PAGE_SIZE),
      rangeLabel,
      createPageButton("▶", offset + PAGE_SIZE),
    ];
    setChildren(pager, "Samples", select, pageControls);
    pager.hidden = sampleCount === 1;
  }
}

function renderQualityCharts(samples, columns, layout) {
  const createScoreChart = (scores, { minAxisLimit, unit, digits }) =>
    createStackedBarChart(columns, layout, {
      height: 130,
      maxValue: Math.max(getMaximum(scores), minAxisLimit),
      unit,
      getSegments: (columnIndex) => {
        const sample = samples[columnIndex];
        const scoreText = `${formatFixed(scores[sample], digits)}${unit}`;
        const tooltip = `${SAMPLES.name[sample]}: ${scoreText}\n${SAMPLES.reason[sample]}`;
        const color = SAMPLES.reason[sample] ? "var(--alert-color)" : "var(--accent-color)";
        return [{ value: scores[sample], color, tooltip }];
      },
    });
  // `createMark(index, tooltipPrefix, bounds)` receives a row index of DATA.byType.
  const createTypeChart = (createMark) =>
    createMatrixChart(TYPE_CATEGORIES, columns, layout, (rowIndex, columnIndex, bounds) => {
      const index = TYPE_ROW_INDICES[samples[columnIndex]].get(PRESENT_TYPES[rowIndex]);
      const tooltipPrefix = `${columns[columnIndex].name}\n${TYPE_CATEGORIES[rowIndex].name}\n`;
      return index !== undefined && createMark(index, tooltipPrefix, bounds);
    });
  const { n_cells, mean_confidence, jsd } = DATA.byType;
  const maxCellCount = getMaximum(n_cells);
  const maxJsd = Math.max(getMaximum(jsd), 0.01);
  const createJsdMark = (index, tooltipPrefix, bounds) =>
    createHeatmapCell(
      bounds,
      ORANGE_SCALE.getColor(jsd[index] / maxJsd),
      `${tooltipPrefix}JSD ${formatFixed(jsd[index], 4)}`,
    );
  const createConfidenceMark = (index, tooltipPrefix, { x, y, width, height }) => {
    const [count, confidence] = [n_cells[index], mean_confidence[index]];
    const tooltip = `${tooltipPrefix}${formatCount(count, "cell")}, confidence ${formatFixed(confidence)}`;
    const geometry = { cx: x + width / 2, cy: y + height / 2, r: 1.5 + 7 * (count / maxCellCount) ** 0.25 };
    const fill = CONFIDENCE_SCALE.getColor(confidence);
    return count > 0 && createSvg("circle", { ...geometry, fill, stroke: "#0004", tooltip });
  };
  setChildren(
    getElement("disagreement"),
    createScoreChart(SAMPLES.disagreement_pct, { minAxisLimit: 1, unit: "%", digits: 1 }),
  );
  setChildren(
    getElement("jsd-total"),
    createScoreChart(SAMPLES.jsd, { minAxisLimit: 0.01, unit: " bits", digits: 3 }),
  );
  setChildren(getElement("jsd"), createTypeChart(createJsdMark));
  setChildren(getElement("jsd-legend"), ORANGE_SCALE.createLegend("JSD 0", formatFixed(maxJsd, 3)));
  setChildren(getElement("confidence-legend"), CONFIDENCE_SCALE.createLegend("Confidence 0", "1"));
  setChildren(getElement("confidence"), createTypeChart(createConfidenceMark));
}

function renderComposition(samples, columns, columnWidth) {
  const getSegments = (columnIndex) =>
    PRESENT_TYPES.filter(getTypeColor).map((type) => {
      const count = getCellCount(samples[columnIndex], type);
      const totalCount = ANALYZED_COUNTS[samples[columnIndex]];
      const countText = `${formatCount(count, "cell")}, ${formatPercent(count / totalCount)}`;
      const tooltip = `${columns[columnIndex].name}\n${TYPE_NAMES[type]}\n${countText}`;
      return { value: (100 * count) / totalCount || 0, color: TYPE_COLORS[type], tooltip };
    });
  const renderChart = () => {
    const totals = columns.map((_, columnIndex) => sum(getSegments(columnIndex).map(({ value }) => value)));
    const maxValue = Math.min(getMaximum(totals), 100) || 1;
    const layout = { left: 110, columnWidth };
    const chart = createStackedBarChart(columns, layout, { height: 420, maxValue, unit: "%", getSegments });
    setChildren(getElement("composition"), chart);
  };
  const getTypeColor = renderTypeLegend(getElement("composition-legend"), PRESENT_TYPES, renderChart);
  renderChart();
}

function renderSamplePage({ orderIndex, offset }) {
  const sampleCount = SAMPLES.name.length;
  const sortSamples = Object.values(SORT_ORDERS)[orderIndex];
  const samples = sortSamples(range(sampleCount)).slice(offset, offset + PAGE_SIZE);
  const columns = samples.map((sample) => ({
    name: SAMPLES.name[sample],
    isFlagged: Boolean(SAMPLES.reason[sample]),
    onclick: DATA.tissue && (() => navigateToSample(sample)),
  }));
  const columnWidth = Math.min(48, PLOT_WIDTH / Math.min(sampleCount, PAGE_SIZE));
  renderPagers(sampleCount);
  renderQualityCharts(samples, columns, { left: LEFT_MARGIN, columnWidth });
  renderComposition(samples, columns, columnWidth);
  const rows = samples.map((sample) => {
    const values = [
      formatInteger(SAMPLES.n_cells[sample]),
      formatPercent(SAMPLES.disagreement_pct[sample] / 100),
      formatFixed(SAMPLES.mean_confidence[sample]),
      formatFixed(SAMPLES.jsd[sample], 3),
    ];
    return [
      createTableCell(createSampleLink(sample)),
      values.map((text) => createTableCell(text, "number")),
      createTableCell(SAMPLES.reason[sample], "alert"),
    ];
  });
  const columnTitles = ["Sample", "Cells", "Disagreement", "Confidence", "JSD", "Flagged because"];
  setChildren(getElement("table"), createTable(columnTitles, rows));
}

function renderFlaggedSamples() {
  const rows = FLAGGED_SAMPLES.slice(0, MAX_FLAGGED_ROWS).map((sample) => [
    createTableCell(createSampleLink(sample)),
    createTableCell(SAMPLES.reason[sample]),
  ]);
  const omittedCount = FLAGGED_SAMPLES.length - rows.length;
  setChildren(
    getElement("flagged"),
    rows.length ? createTable([], rows) : "No sample is flagged.",
    omittedCount > 0 && createHint(`The other ${formatInteger(omittedCount)} are in qc/samples.csv.`),
    createUnknownCellsWarning(),
  );
}

// List samples with over 50% Unknown cells. Flags are relative to the cohort, so they miss such samples when
// many clusters are unnamed.
function createUnknownCellsWarning() {
  const getUnknownFraction = (sample) => getTypeFraction(sample, UNKNOWN_TYPE);
  const samples = range(ANALYZED_COUNTS.length).filter((sample) => getUnknownFraction(sample) > 0.5);
  if (!samples.length) return null;
  const links = sortDescending(samples, getUnknownFraction)
    .slice(0, 5)
    .map((sample, index) => [
      index > 0 && ", ",
      createSampleLink(sample),
      ` ${formatPercent(getUnknownFraction(sample), 0)}`,
    ]);
  const warning = createHtml(
    "span",
    { class: "alert" },
    `Most cells are Unknown in ${formatCount(samples.length, "sample")}: `,
  );
  return [
    createHtml("div", {}, warning, links, samples.length > links.length && ", …"),
    createHint("Unknown cells count as confidence 0. Naming the blank clusters usually helps."),
  ];
}

renderFlaggedSamples();
renderSamplePage(pagination);
