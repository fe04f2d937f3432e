// The scripts of a page are concatenated into one global scope. This configuration reads each page's script
// list from its template, so that undefined, redeclared and unused names are detected across files.

import { globSync, readFileSync } from "node:fs";
import path from "node:path";

import js from "@eslint/js";
import { analyze } from "eslint-scope";
import { parse } from "espree";
import globals from "globals";

const ASSET_PATHS = globSync("conclave_gpu/**/assets/*.{js,html}", { cwd: import.meta.dirname });
const readAsset = (assetPath) => readFileSync(path.join(import.meta.dirname, assetPath), "utf8");

// Return the path of the asset `name`, preferring the directory of `templatePath`.
function resolveAsset(name, templatePath) {
  const matches = ASSET_PATHS.filter((assetPath) => path.basename(assetPath) === path.basename(name));
  if (!matches.length) throw new Error(`${templatePath} refers to ${name}, which is in no assets directory.`);
  return matches.find((assetPath) => path.dirname(assetPath) === path.dirname(templatePath)) ?? matches[0];
}

// Return the scripts that `templatePath` and its parent template name in double quotes.
function getScriptPaths(templatePath) {
  const template = readAsset(templatePath);
  const parentName = template.match(/{% extends "(.+?)"/)?.[1];
  return [
    ...(parentName ? getScriptPaths(resolveAsset(parentName, templatePath)) : []),
    ...template.matchAll(/"([\w/.-]+\.js)"/g).map(([, name]) => resolveAsset(name, templatePath)),
  ];
}

// Return the top-level names that `scriptPath` declares, and the undeclared names that it references.
function analyzeScript(scriptPath) {
  let syntaxTree;
  try {
    syntaxTree = parse(readAsset(scriptPath), { ecmaVersion: "latest", range: true });
  } catch {
    // ESLint reports the syntax error with its location.
    return { declared: [], referenced: [] };
  }
  const { variables, through } = analyze(syntaxTree, { ecmaVersion: 2026 }).globalScope;
  return {
    declared: variables.map(({ name }) => name),
    referenced: through.map(({ identifier }) => identifier.name),
  };
}

const SCRIPT_PATHS = ASSET_PATHS.filter((assetPath) => assetPath.endsWith(".js"));
const SCRIPT_NAMES = new Map(SCRIPT_PATHS.map((scriptPath) => [scriptPath, analyzeScript(scriptPath)]));
const PAGES = ASSET_PATHS.filter((assetPath) => assetPath.endsWith(".html")).map(getScriptPaths);

// Equivalent to an `exported` directive: `no-unused-vars` skips the names that are given as options.
const markExportedRule = {
  meta: { schema: { type: "array", items: { type: "string" } } },
  create: ({ options, sourceCode }) => ({
    Program: (node) => options.forEach((name) => sourceCode.markVariableAsUsed(name, node)),
  }),
};

// A script may use the names that all of its pages declare; a name is used if any of its pages references it.
function createScriptConfig(scriptPath) {
  const pages = PAGES.filter((page) => page.includes(scriptPath));
  const collectNames = (page, field) =>
    page.filter((other) => other !== scriptPath).flatMap((other) => SCRIPT_NAMES.get(other)[field]);
  const [firstNames = new Set(), ...otherNames] = pages.map(
    (page) => new Set(collectNames(page, "declared")),
  );
  const sharedNames = otherNames.reduce((common, names) => common.intersection(names), firstNames);
  return {
    files: [scriptPath.replaceAll(path.sep, "/")],
    languageOptions: { globals: Object.fromEntries([...sharedNames].map((name) => [name, "readonly"])) },
    rules: { "page/mark-exported": ["error", ...pages.flatMap((page) => collectNames(page, "referenced"))] },
  };
}

export default [
  js.configs.recommended,
  {
    files: ["conclave_gpu/**/assets/*.js"],
    languageOptions: { sourceType: "script", globals: globals.browser },
    plugins: { page: { rules: { "mark-exported": markExportedRule } } },
    rules: {
      eqeqeq: "error",
      // Without this, a misspelled local variable resolves to a property of `window`.
      "no-restricted-globals": ["error", "event", "length", "name", "origin", "parent", "status", "top"],
      "prefer-const": "error",
    },
  },
  ...SCRIPT_PATHS.map(createScriptConfig),
];
