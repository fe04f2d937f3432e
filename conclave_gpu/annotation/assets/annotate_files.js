// Persistence in localStorage, CSV export and import, and page initialization.

const STORAGE_PREFIX = `conclave-names:${METHODS.map(({ fingerprint }) => fingerprint).join()}`;
const CSV_HEADER = [
  "method",
  "cluster_id",
  "n_cells",
  "annotation",
  "automatic",
  "named_by",
  "previous",
  "edited",
  "clustering",
  "suggestion",
  "suggested_by",
];
const FORMULA_PATTERN = /^['\s]*[=+@-]/;
const MAX_IMPORT_BYTES = 32 << 20;

function showMessage(...children) {
  setChildren(getElement("message"), children).hidden = false;
}

const showWarning = (text) => showMessage(createHtml("span", { class: "alert" }, text));

// Only edits are stored, each with the name that it replaced, so a later change in the run's files takes
// precedence. The exception is a name that came from a download of this page, which predates the edit.
// Each cluster has its own key, which a tab writes only on a change, so tabs do not overwrite each other.
const CLUSTER_BY_STORAGE_KEY = new Map(
  CLUSTERS.map((cluster, index) => [`${STORAGE_PREFIX}:${index}`, cluster]),
);
const serializeEdit = ({ savedName, name, downloadedNames, suggestedBy }) =>
  JSON.stringify([savedName, name, downloadedNames, suggestedBy]);

// Call `callback(storageKey, cluster)` for every cluster, and show a message if localStorage is unavailable.
function forEachStorageKey(callback) {
  try {
    for (const [storageKey, cluster] of CLUSTER_BY_STORAGE_KEY) callback(storageKey, cluster);
  } catch {
    showMessage("This browser does not let the page keep your work. Download the names before you close it.");
  }
}

function saveEdits() {
  forEachStorageKey((storageKey, cluster) => {
    if (!cluster.isEdited || cluster.storedEdit === serializeEdit(cluster)) return;
    localStorage.setItem(storageKey, serializeEdit(cluster));
    cluster.storedEdit = serializeEdit(cluster);
  });
}

function restoreEdits() {
  const initialSnapshot = createSnapshot();
  forEachStorageKey((storageKey, cluster) => {
    const storedEdit = localStorage.getItem(storageKey);
    if (!storedEdit) return;
    const [replacedName, name, downloadedNames, suggestedBy = ""] = JSON.parse(storedEdit);
    const { savedName } = cluster;
    const isSavedNameUnchanged = replacedName === savedName;
    const isEditCurrent =
      isSavedNameUnchanged ||
      (name !== savedName && downloadedNames.includes(savedName)) ||
      (name !== replacedName && !hasManualName(cluster));
    if (isEditCurrent) {
      Object.assign(cluster, {
        name,
        suggestedBy,
        isEdited: true,
        downloadedNames: isSavedNameUnchanged ? downloadedNames : [],
      });
    } else {
      localStorage.removeItem(storageKey);
    }
  });
  if (CLUSTERS.some(({ isEdited }) => isEdited)) undoStack.push(initialSnapshot);
}

// Apply another tab's edit, also to the snapshots, so that undo does not revert it.
addEventListener("storage", ({ key, newValue }) => {
  const cluster = CLUSTER_BY_STORAGE_KEY.get(key);
  if (!cluster || !newValue) return;
  const [, name, downloadedNames, suggestedBy = ""] = JSON.parse(localStorage.getItem(key) ?? newValue);
  if (name !== cluster.name) {
    for (const snapshot of [...undoStack, ...redoStack]) {
      Object.assign(snapshot[CLUSTERS.indexOf(cluster)], { name, suggestedBy });
    }
  }
  Object.assign(cluster, { name, downloadedNames, suggestedBy, isEdited: true });
  cluster.storedEdit = serializeEdit(cluster);
  handleNamesChanged();
});

function quoteCsvField(text) {
  const escapedText = FORMULA_PATTERN.test(text) ? `'${text}` : text;
  return `"${escapedText.replaceAll('"', '""')}"`;
}

function downloadAnnotations() {
  const rows = CLUSTERS.map(
    ({ method, id, size, name, automaticName, namedBy, suggestedBy, savedName, isEdited }) => {
      const textFields = [name.trim(), automaticName, namedBy, savedName].map(quoteCsvField);
      const suggestionFields = [suggestedBy && name.trim(), suggestedBy].map(quoteCsvField);
      const editedField = isEdited ? "yes" : "";
      return [method.name, id, size, ...textFields, editedField, method.fingerprint, ...suggestionFields];
    },
  );
  const blob = new Blob(["\ufeff", [CSV_HEADER, ...rows].join("\r\n"), "\r\n"], { type: "text/csv" });
  const fileName = `${DATA.title.replace(/[^\w-]+/g, "_").replace(/^-+/, "")}_annotations.csv`;
  createHtml("a", { href: URL.createObjectURL(blob), download: fileName }).click();
  for (const { name, downloadedNames } of CLUSTERS) {
    if (!downloadedNames.includes(name.trim())) downloadedNames.push(name.trim());
  }
  saveEdits();
  const unannotatedMethods = METHODS.filter(({ clusters }) => !clusters.some(({ key }) => key));
  if (unannotatedMethods.length) {
    const titles = unannotatedMethods.map(({ title }) => title).join(", ");
    showWarning(
      `Saved, but every method must vote before cells can be labelled. Still without names: ${titles}.`,
    );
  } else {
    showMessage(
      "Next, where the run is: ",
      createHtml("code", {}, `conclave ${DATA.command} --annotations ${fileName}`),
    );
  }
}

// Return the rows of `text` after its header as objects.
// Detect the delimiter, which a spreadsheet may change.
function parseAnnotationCsv(text) {
  const headerOffset = text.search(/"?method"?[,;\t]/i);
  if (headerOffset < 0) return [];
  const csvText = text.slice(headerOffset);
  const [delimiter] = csvText.match(/[,;\t]/);
  const fieldPattern = RegExp(
    `(?:"((?:[^"]|"")*)"|([^${delimiter}\\r\\n]*))(${delimiter}|\\r\\n?|\\n|$)`,
    "g",
  );
  const rows = [[]];
  for (const [, quotedField, unquotedField, terminator] of csvText.matchAll(fieldPattern)) {
    const value = (quotedField?.replaceAll('""', '"') ?? unquotedField).trim();
    rows.at(-1).push(value.startsWith("'") && FORMULA_PATTERN.test(value) ? value.slice(1) : value);
    if (terminator !== delimiter) rows.push([]);
  }
  const [header, ...dataRows] = rows.filter((row) => row.some(Boolean));
  return dataRows.map((row) =>
    Object.fromEntries(header.map((name, index) => [name.toLowerCase(), row[index] ?? ""])),
  );
}

async function importAnnotations(file) {
  const rows = file.size < MAX_IMPORT_BYTES ? parseAnnotationCsv(await file.text()) : [];
  const changes = rows.map((row) => {
    const method = METHODS.find(
      ({ name, fingerprint }) => name === row.method?.toLowerCase() && fingerprint === row.clustering,
    );
    return {
      cluster: method?.clusters[parseInt(row.cluster_id)],
      name: row.annotation,
      automaticName: row.automatic,
      namedBy: row.named_by,
      suggestedBy: row.suggestion === row.annotation ? row.suggested_by : "",
      isUnedited: !row.edited && row.annotation === row.previous && row.annotation === row.automatic,
    };
  });
  if (!changes.length || changes.some(({ cluster, name }) => !cluster || name === undefined)) {
    return showWarning(
      `${file.name} belongs to another clustering, or did not come from this page. Nothing was changed.`,
    );
  }
  // Unedited rows do not overwrite manual names, so that the annotations of two users merge.
  renameClusters(
    changes.filter(
      ({ cluster, name, isUnedited }) => name !== cluster.name && !(isUnedited && hasManualName(cluster)),
    ),
  );
  state.isTyping = false;
  showMessage(`Loaded the names of ${formatCount(changes.length, "cluster")} from ${file.name}.`);
}

getElement("download").onclick = downloadAnnotations;
getElement("load").onclick = () => getElement("file").click();
getElement("file").onchange = ({ target }) =>
  target.files.length && importAnnotations(target.files[0]).then(() => (target.value = ""));

restoreEdits();
updateVocabulary();
countVotes();
selectFirstCluster(METHODS[0]);
handleNamesChanged();
if (CLUSTERS.some(({ key, typeKey }) => key !== typeKey)) {
  showMessage(
    "Some names count as another type in the results. Names in use, at the lower right, shows which.",
  );
}
