"use strict";

// Colours Python, the C++ or CUDA inside its strings, and diffs. This is done here and not as the report is
// built, because a sweep has tens of thousands of kernels and a reader opens a few. Only text nodes are made.

const MAX_CHARS = 300000;
const MAX_BLOCKS_AT_ONCE = 40;
const words = (text) => `\\b(?:${text.trim().split(/\s+/).join("|")})\\b`;
const NUMBER = /\b(?:0x[\da-fA-F]+|\d+\.?\d*(?:[eE][+-]?\d+)?)[fFuUlL]*\b/.source;
const STRING = /"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'/.source;
const CALL = /\b[A-Za-z_]\w*(?=\(|<<<)/.source;

const grammar = (rules) => new RegExp(Object.entries(rules).map(([kind, rule]) => `(?<${kind}>${rule})`).join("|"), "g");

const PYTHON = grammar({
  comment: /#.*/.source,
  long: /"""[^]*?(?:"""|$)|'''[^]*?(?:'''|$)/.source,
  string: STRING,
  keyword: words(`and as assert async await break class continue def del elif else except finally for from global
    if import in is lambda nonlocal not or pass raise return try while with yield None True False self`),
  number: NUMBER,
  name: `@[\\w.]+|${CALL}`,
});

const CPP = grammar({
  comment: /\/\/.*|\/\*[^]*?(?:\*\/|$)/.source,
  string: STRING,
  keyword: `#\\s*\\w+|\\b__\\w+__\\b|${words(`asm auto bool break case char class const constexpr continue default do
    double else enum extern false float float[234] for half if inline int int[234] u?int\\d+_t long namespace nullptr
    return short size_t sizeof static struct switch template true typedef typename unsigned using void volatile while`)}`,
  number: NUMBER,
  name: `${words("threadIdx blockIdx blockDim gridDim")}|${CALL}`,
});

function* tokens(text, pattern) {
  let end = 0;
  for (const match of text.matchAll(pattern)) {
    yield ["", text.slice(end, match.index)];
    end = match.index + match[0].length;
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    if (kind === "long" && /[;{}]\s*$|#include|\);/m.test(match[0])) {
      const close = match[0].length >= 6 && match[0].endsWith(match[0].slice(0, 3)) ? -3 : match[0].length;
      yield ["string", match[0].slice(0, 3)];
      yield* tokens(match[0].slice(3, close), CPP);
      yield ["string", match[0].slice(close)];
    } else {
      yield [kind === "long" ? "string" : kind, match[0]];
    }
  }
  yield ["", text.slice(end)];
}

function span(kind, text = "") {
  return Object.assign(document.createElement("span"), { className: kind, textContent: text });
}

function codeLines(text) {
  const lines = [span("line")];
  for (const [kind, piece] of tokens(text, PYTHON)) {
    piece.split("\n").forEach((part, index) => {
      if (index) {
        lines.at(-1).append("\n");
        lines.push(span("line"));
      }
      if (part) lines.at(-1).append(kind ? span(kind, part) : part);
    });
  }
  return lines.filter((line) => line.hasChildNodes());
}

function diffLines(text) {
  const kinds = { "+": "added", "-": "removed", "@": "comment" };
  return text.split(/(?<=\n)/).map((line) => span(`change ${kinds[line[0]] ?? ""}`, line));
}

function colour(block) {
  const text = block.textContent;
  if (text.length > MAX_CHARS) return;
  const code = document.createElement("code");
  for (const line of block.dataset.language === "diff" ? diffLines(text) : codeLines(text)) code.append(line);
  block.replaceChildren(code);
}

// A long search has thousands of blocks. Each of those is coloured when it comes into view.
const blocks = document.querySelectorAll("pre[data-language=python], pre[data-language=diff]");
const inView = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    inView.unobserve(target);
    colour(target);
  }
});
blocks.forEach((block) => (blocks.length > MAX_BLOCKS_AT_ONCE ? inView.observe(block) : colour(block)));
