// Utilities for all pages. User text enters the DOM only as text nodes and attribute values.

const TYPED_ARRAYS = { uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, float32: Float32Array };

// JSON reviver: convert a `value` of the form { typed, base64 } to a typed array.
function decodeTypedArray(_, value) {
  if (!value?.typed) return value;
  const TypedArray = TYPED_ARRAYS[value.typed];
  if (Uint8Array.fromBase64) return new TypedArray(Uint8Array.fromBase64(value.base64).buffer);
  const binaryString = atob(value.base64);
  const bytes = new Uint8Array(binaryString.length);
  for (let i = 0; i < binaryString.length; i++) bytes[i] = binaryString.charCodeAt(i);
  return new TypedArray(bytes.buffer);
}

const getElement = (id) => document.getElementById(id);
const DATA = JSON.parse(getElement("data").textContent, decodeTypedArray);

const range = (count) => Array.from({ length: count }, (_, index) => index);
const sum = (values) => values.reduce((total, value) => total + value, 0);
// Return the maximum of `values` and 0, ignoring NaN.
const getMaximum = (values) => values.reduce((maximum, value) => (value > maximum ? value : maximum), 0);
const sortDescending = (items, getKey) => [...items].sort((a, b) => (getKey(b) || 0) - (getKey(a) || 0));
const formatInteger = (value) => value.toLocaleString("en-US");
const formatFixed = (value, digits = 2) => (Number.isFinite(value) ? value.toFixed(digits) : "–");
const formatPercent = (fraction, digits = 1) =>
  Number.isFinite(fraction) ? `${formatFixed(100 * fraction, digits)}%` : "–";
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

function truncateMiddle(text, maxLength) {
  const characters = [...text];
  if (characters.length <= maxLength) return text;
  const halfLength = maxLength >> 1;
  return `${characters.slice(0, halfLength).join("")}…${characters.slice(1 - halfLength).join("")}`;
}

// In `attributes`, "on*" keys are event handlers, and `tooltip` is a string or a function of a pointer event.
function initializeElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on") || name === "tooltip") element[name] = value;
    else element.setAttribute(name, value);
  }
  return setChildren(element, children);
}

// Replace the children of `element` and return it. Flatten `children` and skip falsy values other than 0.
function setChildren(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const createHtml = (tag, attributes = {}, ...children) =>
  initializeElement(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes = {}, ...children) =>
  initializeElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const createSwatch = (color) => createHtml("span", { class: "swatch", style: `background:${color}` });
const createHint = (...children) => createHtml("p", { class: "hint" }, children);
const createBar = (fraction, color = "") =>
  createHtml("div", { class: "bar", style: `width:${100 * fraction || 0}%;background:${color}` });
const setOptions = (select, labels) =>
  setChildren(
    select,
    labels.map((label, index) => createHtml("option", { value: index }, label)),
  );

// Return a colour scale on [0, 1] that interpolates the evenly spaced hexadecimal colours in `stops`.
function createColorScale(...stops) {
  const rgbStops = stops.map((stop) =>
    [1, 3, 5].map((offset) => parseInt(stop.slice(offset, offset + 2), 16)),
  );
  const colors = range(256).map((level) => {
    const position = (level / 255) * (stops.length - 1);
    const stopIndex = Math.min(Math.floor(position), stops.length - 2);
    const rgb = rgbStops[stopIndex].map(
      (start, channel) => start + (rgbStops[stopIndex + 1][channel] - start) * (position - stopIndex),
    );
    return `rgb(${rgb.map(Math.round)})`;
  });
  const getColor = (value) =>
    Number.isNaN(value) ? "#ccc" : colors[Math.round(255 * Math.max(0, Math.min(1, value)))];
  const createLegend = (minLabel, maxLabel) => {
    const colorBar = createHtml("span", {
      class: "color-bar",
      style: `background:linear-gradient(90deg,${stops})`,
    });
    return createHtml("span", { style: "white-space:nowrap" }, minLabel, colorBar, maxLabel);
  };
  return { getColor, createLegend };
}

const BLUE_SCALE = createColorScale("#fafcff", "#c9dcf0", "#62a3d1", "#1d63a8", "#0a2a5c");

document.addEventListener("pointermove", (event) => {
  let node = event.target;
  while (node && !node.tooltip) node = node.parentNode;
  const text = typeof node?.tooltip === "function" ? node.tooltip(event) : node?.tooltip;
  const tooltip = getElement("tooltip");
  tooltip.hidden = !text;
  if (!text) return;
  tooltip.textContent = text;
  tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`;
  tooltip.style.top = `${Math.min(event.clientY + 16, innerHeight - tooltip.offsetHeight - 4)}px`;
});
for (const eventType of ["scroll", "keydown"]) {
  document.addEventListener(eventType, () => (getElement("tooltip").hidden = true), true);
}
