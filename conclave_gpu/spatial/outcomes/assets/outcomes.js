// The outcome report. `row` is an index into the feature ranking, which is sorted by descending importance.

const { summary: SUMMARY } = DATA;
const MAX_TABLE_ROWS = 200;
const MAX_FEATURE_PLOTS = 8;
let plottedRows = [];

const formatSignificant = (value) => (Number.isFinite(value) ? `${+value.toPrecision(2)}` : "–");
const formatPValue = (negativeLogP) =>
  negativeLogP > 3 ? (10 ** -negativeLogP).toExponential(1) : formatSignificant(10 ** -negativeLogP);
const formatAdjustedPValue = (row) => formatPValue(-Math.log10(DATA.adjusted[row] || 1e-45));
const getExtent = (values) =>
  values.reduce(([min, max], value) => [Math.min(min, value), Math.max(max, value)], [Infinity, -Infinity]);

// Return a function with `ticks` that maps [min, max], padded by 5%, linearly to [rangeStart, rangeEnd].
function createLinearScale([min, max], rangeStart, rangeEnd) {
  const padding = (max - min || Math.abs(max) || 1) * 0.05;
  const span = max - min + 2 * padding;
  const scale = (value) => rangeStart + ((value - min + padding) / span) * (rangeEnd - rangeStart);
  const magnitude = 10 ** Math.floor(Math.log10(span / 6));
  const tickStep = magnitude * [1, 2, 5, 10].find((factor) => 6 * factor * magnitude >= span);
  scale.ticks = range(7)
    .map((index) => (Math.ceil((min - padding) / tickStep) + index) * tickStep)
    .filter((tick) => tick <= max + padding);
  return scale;
}

// An axis is { domain, title, hideTicks }.
// `createMarks(xScale, yScale, createXLabel)` returns the data elements.
function createPlot({ width, height, xAxis, yAxis, createMarks }) {
  const [left, bottom] = [58, height - 40];
  const xScale = createLinearScale(xAxis.domain, left, width - 10);
  const yScale = createLinearScale(yAxis.domain, bottom, 6);
  const createText = (content, attributes) =>
    createSvg("text", { "text-anchor": "middle", ...attributes }, content);
  const createXLabel = (content, value) => createText(content, { x: xScale(value), y: bottom + 16 });
  const formatTick = (value) => `${+value.toPrecision(6)}`;
  return createSvg(
    "svg",
    { class: "plot", viewBox: `0 0 ${width} ${height}` },
    yScale.ticks.map((tick) => [
      createSvg("line", { x1: left, x2: width - 10, y1: yScale(tick), y2: yScale(tick), stroke: "#e6e9ee" }),
      createText(formatTick(tick), { x: left - 6, y: yScale(tick) + 4, "text-anchor": "end" }),
    ]),
    !xAxis.hideTicks && xScale.ticks.map((tick) => createXLabel(formatTick(tick), tick)),
    createText(xAxis.title, { x: (left + width) / 2, y: height - 6 }),
    createText(yAxis.title, { transform: `translate(12,${bottom / 2}) rotate(-90)` }),
    createMarks(xScale, yScale, createXLabel),
  );
}

function computeQuantile(sortedValues, probability) {
  const position = probability * (sortedValues.length - 1);
  const lowerValue = sortedValues[Math.floor(position)];
  return lowerValue + (position % 1) * (sortedValues[Math.ceil(position)] - lowerValue);
}

// Return a box plot of the feature at `row`, with one point per patient and one box per outcome.
function createFeaturePlot(row) {
  const patientCount = DATA.patients.length;
  const values = DATA.values.subarray(row * patientCount, (row + 1) * patientCount);
  const groups = [1, 0].map((outcome) =>
    range(values.length).filter(
      (patient) => DATA.positive[patient] === outcome && !Number.isNaN(values[patient]),
    ),
  );
  const createMarks = (xScale, yScale, createXLabel) =>
    groups.map((patients, groupIndex) => {
      const sortedValues = patients.map((patient) => values[patient]).sort((a, b) => a - b);
      const [lowerY, medianY, upperY] = [0.25, 0.5, 0.75].map((probability) =>
        yScale(computeQuantile(sortedValues, probability)),
      );
      const [left, right] = [xScale(groupIndex - 0.3), xScale(groupIndex + 0.3)];
      const points = patients.map((patient, index) => {
        const jitter = 0.44 * (((index * 0.618) % 1) - 0.5);
        return createSvg("circle", {
          cx: xScale(groupIndex + jitter),
          cy: yScale(values[patient]),
          r: 3.2,
          fill: DATA.colours[groupIndex],
          tooltip: `${DATA.patients[patient]}: ${+values[patient].toPrecision(4)}`,
        });
      });
      return [
        createSvg("rect", {
          x: left,
          width: xScale(0.6) - xScale(0),
          y: upperY,
          height: lowerY - upperY,
          fill: "#e9edf2",
        }),
        createSvg("line", {
          x1: left,
          x2: right,
          y1: medianY,
          y2: medianY,
          stroke: "#1c2430",
          "stroke-width": 2,
        }),
        points,
        createXLabel(
          `${truncateMiddle(SUMMARY.labels[groupIndex], 12)} (n = ${patients.length})`,
          groupIndex,
        ),
      ];
    });
  const xAxis = { domain: [-0.45, 1.45], title: SUMMARY.outcome, hideTicks: true };
  const yAxis = { domain: getExtent(groups.flat().map((patient) => values[patient])), title: "" };
  return createHtml(
    "div",
    {},
    createHtml("h3", {}, `${row + 1}. ${DATA.names[row]}`),
    createHint(`p = ${formatPValue(DATA.logP[row])}, adjusted ${formatAdjustedPValue(row)}`),
    values.length
      ? createPlot({ width: 320, height: 230, xAxis, yAxis, createMarks })
      : createHint("Its values are in sample_feature_data.csv."),
  );
}

function renderFeaturePlots(rows) {
  plottedRows = rows.slice(0, MAX_FEATURE_PLOTS);
  setChildren(getElement("plots"), plottedRows.map(createFeaturePlot));
}

function selectFeature(row) {
  renderFeaturePlots([row, ...plottedRows.filter((other) => other !== row)]);
  getElement("plots").scrollIntoView({ block: "nearest" });
}

const getComparisonRows = () =>
  range(DATA.names.length).filter((row) => DATA.comparison[row] === +getElement("comparison").value);

function renderRankingTable() {
  const query = getElement("search").value.toLowerCase();
  const matchingRows = getComparisonRows().filter((row) => DATA.names[row].toLowerCase().includes(query));
  const hasLowCountFields = SUMMARY.n_few_cells > 0;
  const columnTitles = [
    "Patients",
    "Importance",
    "Effect",
    "p",
    "Adjusted",
    hasLowCountFields && "p*",
  ].filter(Boolean);
  const headerRow = createHtml(
    "tr",
    {},
    createHtml("th", {}, "Rank"),
    createHtml("th", {}, "Feature"),
    columnTitles.map((title) => createHtml("th", { class: "number" }, title)),
  );
  const tableRows = matchingRows.slice(0, MAX_TABLE_ROWS).map((row) => {
    const values = [
      DATA.tested[row],
      formatFixed(DATA.importance[row], 3),
      formatFixed(DATA.effect[row]),
      formatPValue(DATA.logP[row]),
      formatAdjustedPValue(row),
      hasLowCountFields && formatPValue(DATA.logPWithoutFew[row]),
    ];
    return createHtml(
      "tr",
      { class: "clickable", onclick: () => selectFeature(row), tooltip: DATA.names[row] },
      createTableCell(row + 1),
      createTableCell(DATA.names[row], "clip"),
      values.filter(Boolean).map((text) => createTableCell(text, "number")),
    );
  });
  setChildren(getElement("ranking"), createHtml("table", {}, headerRow, tableRows));
}

function renderVolcanoPlot(rows) {
  const maxEffect = getMaximum(rows.map((row) => Math.abs(DATA.effect[row])));
  const [positiveLabel, negativeLabel] = SUMMARY.labels;
  const xAxis = {
    domain: [-maxEffect, maxEffect],
    title: `Effect: median z-score with ${SUMMARY.outcome} ${positiveLabel}, less that with ${negativeLabel}`,
  };
  const yAxis = { domain: [0, getMaximum(rows.map((row) => DATA.logP[row]))], title: "−log10 p" };
  const getColor = (row) =>
    DATA.adjusted[row] < DATA.fdr ? "#b93c0b" : row < SUMMARY.n_top ? "#1d63a8" : "#b8bfc9";
  const createMarks = (xScale, yScale) => [
    [...rows]
      .reverse()
      .map((row) =>
        createSvg("circle", {
          cx: xScale(DATA.effect[row]),
          cy: yScale(DATA.logP[row]),
          r: 3,
          fill: getColor(row),
          class: "clickable",
          tooltip: DATA.names[row],
          onclick: () => selectFeature(row),
        }),
      ),
    rows
      .slice(0, 5)
      .map((row) =>
        createSvg("text", { x: xScale(DATA.effect[row]) + 4, y: yScale(DATA.logP[row]) - 4 }, row + 1),
      ),
  ];
  setChildren(getElement("volcano"), createPlot({ width: 640, height: 470, xAxis, yAxis, createMarks }));
}

function renderComparison() {
  const rows = getComparisonRows();
  renderVolcanoPlot(rows);
  renderFeaturePlots(rows);
  renderRankingTable();
}

// Index 0 is the observed outcome. It is drawn last, above the permutations.
function renderPermutationPlot() {
  const indices = range(DATA.shuffledP.length).reverse();
  const negativeLogP = [...DATA.shuffledP].map((value) => -Math.log10(Math.max(value, 1e-38)));
  const xAxis = { domain: getExtent([...DATA.shuffledEffect]), title: "Mean size of effect" };
  const yAxis = { domain: getExtent(negativeLogP), title: "−log10 of the mean p" };
  const createMarks = (xScale, yScale) =>
    indices.map((index) => {
      const isObserved = index === 0;
      return createSvg("circle", {
        cx: xScale(DATA.shuffledEffect[index]),
        cy: yScale(negativeLogP[index]),
        r: isObserved ? 6 : 3.5,
        fill: isObserved ? "#b93c0b" : "#b8bfc9",
        tooltip: isObserved ? "The real outcomes" : `Shuffle ${index}`,
      });
    });
  setChildren(getElement("permutations"), createPlot({ width: 640, height: 330, xAxis, yAxis, createMarks }));
}

setOptions(getElement("comparison"), SUMMARY.comparisons);
getElement("comparison").value = DATA.comparison[0];
getElement("comparison").hidden = SUMMARY.comparisons.length === 1;
getElement("comparison").onchange = renderComparison;
getElement("search").oninput = renderRankingTable;
renderComparison();
if (SUMMARY.permutation_p) renderPermutationPlot();
