// The report of a Pixie run.

// Render `heatmap` in the element `elementId`; `unit` is the noun for its row counts.
function renderHeatmap(elementId, heatmap, unit) {
  const { rows, columns, values, shades: scaledValues } = heatmap;
  const totalCount = sum(rows.map(({ count }) => count));
  const categories = rows.map((row) => ({
    name: `${row.name} · ${formatPercent(row.count / totalCount)}`,
    color: row.colour,
  }));
  const layout = { left: measureLabelMargin(categories), columnWidth: 20 };
  const chart = createMatrixChart(categories, columns, layout, (rowIndex, columnIndex, bounds) => {
    const index = rowIndex * columns.length + columnIndex;
    const rowText = `${rows[rowIndex].name}: ${formatCount(rows[rowIndex].count, unit)}`;
    const columnText = `${columns[columnIndex].name}: mean ${formatFixed(values[index], 3)}`;
    return createHeatmapCell(bounds, BLUE_SCALE.getColor(scaledValues[index]), `${rowText}\n${columnText}`);
  });
  setChildren(getElement(elementId), chart);
}

function renderOverlay(elementId, fieldName, pngBase64, clusters) {
  const image = createHtml("img", {
    src: `data:image/png;base64,${pngBase64}`,
    alt: fieldName,
    style: "width:100%",
  });
  const sortedClusters = [...clusters].sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  const legend = sortedClusters.map((cluster) =>
    createHtml(
      "span",
      { style: "display:inline-block;margin-right:10px" },
      createSwatch(cluster.colour),
      cluster.name,
    ),
  );
  setChildren(getElement(elementId), image, createHint(legend));
}

function renderFieldOverlays(fieldIndex) {
  const [fieldName, pixelPng, cellPng] = DATA.overlays[fieldIndex];
  renderOverlay("pixel-picture", fieldName, pixelPng, DATA.pixels.rows);
  renderOverlay("cell-picture", fieldName, cellPng, DATA.types.rows);
}

function renderSummaryMetrics({ fov, n_cells, n_unassigned }) {
  const metrics = [
    [fov.length, "fields"],
    [sum(n_cells), "cells"],
    [DATA.pixels.rows.length, "pixel clusters"],
    [DATA.types.rows.length, "cell types"],
    [sum(n_unassigned), "cells without a clustered pixel"],
  ];
  const elements = metrics.map(([count, label]) =>
    createHtml("div", {}, createHtml("b", {}, formatInteger(count)), label),
  );
  setChildren(getElement("summary-metrics"), elements);
}

const createRowCells = (name, ...values) => [
  createTableCell(name, "clip"),
  values.map((value) => createTableCell(value)),
];

function renderFieldTable({ fov, n_cells, n_unassigned, dropped_pixels_pct }) {
  const fieldIndices = sortDescending(range(fov.length), (index) => dropped_pixels_pct[index]);
  const rows = fieldIndices.map((index) =>
    createRowCells(
      fov[index],
      formatInteger(n_cells[index]),
      formatInteger(n_unassigned[index]),
      formatPercent(dropped_pixels_pct[index] / 100),
    ),
  );
  setChildren(getElement("totals"), createTable(["Field", "Cells", "Unassigned", "Pixels dropped"], rows));
}

function renderAuditTable({ cell_type = [], count, n_flagged }) {
  const rows = cell_type.map((name, index) =>
    createRowCells(
      name,
      formatInteger(count[index]),
      formatInteger(n_flagged[index]),
      formatPercent(n_flagged[index] / count[index]),
    ),
  );
  setChildren(getElement("audit"), createTable(["Type", "Cells", "Flagged", "Share"], rows));
}

renderSummaryMetrics(DATA.fields);
setOptions(
  getElement("field"),
  DATA.overlays.map(([fieldName]) => fieldName),
);
getElement("field").onchange = ({ target }) => renderFieldOverlays(target.value);
renderFieldOverlays(0);
renderHeatmap("pixels", DATA.pixels, "pixel");
renderHeatmap("types", DATA.types, "cell");
renderHeatmap("pixel-fractions", DATA.shares, "cell");
renderFieldTable(DATA.fields);
renderAuditTable(DATA.audit);
