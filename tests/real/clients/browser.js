// Keeps a page open in headless Chromium at 1280x720. Argument: URL. Each line of input is a JSON
// array of a command and its arguments, and is answered by a line of JSON.

/* global document, getSelection, innerHeight, innerWidth, NodeFilter, Range */

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { argv, env, getuid, stdin, stdout } from "node:process";
import { createInterface } from "node:readline";

import { chromium } from "playwright-core";

const url = argv[2];
const onPath = env.PATH.split(":").map((folder) => `${folder}/chromium`);
const executablePath = env.CHROMIUM ?? onPath.find(existsSync);
assert(executablePath, "chromium is not on PATH: install it, or set CHROMIUM to its path");
const browser = await chromium.launch({
  executablePath,
  // Chromium will not start its sandbox as root.
  chromiumSandbox: getuid() !== 0,
  args: ["--disable-gpu", "--disable-quic"],
});
const page = await browser.newPage({ viewport: { width: 1280, height: 720 } });

const complaints = [];
page.on("pageerror", (error) => complaints.push(`exception: ${error}`));
page.on("console", (message) => complaints.push(`console: ${message.text()}`));
page.on("request", (request) => {
  if (!request.url().startsWith(url)) complaints.push(`outside request: ${request.url()}`);
});
await page.goto(url);

// Runs in the page.
function read() {
  // Only text that starts and ends on the first screen, with nothing drawn over it.
  const seen = (element) => {
    const words = [];
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
      const range = new Range();
      range.selectNode(walker.currentNode);
      const { left, top, right, bottom } = range.getBoundingClientRect();
      const inside = left >= 0 && top >= 0 && right <= innerWidth && bottom <= innerHeight;
      const front = document.elementFromPoint(left + 1, top + 5);
      if (inside && front === walker.currentNode.parentElement) words.push(walker.currentNode.data);
    }
    return words.join(" ");
  };
  const all = (selector) => [...document.querySelectorAll(selector)];
  return {
    diagnosis: seen(document.querySelector("#diagnosis")),
    clients: all("#clients tbody tr").map((row) => [...row.cells].map(seen)),
    plots: all("figure").map((plot) => ({
      text: seen(plot),
      rises: [...plot.querySelectorAll("polyline")].some((line) => line.getBBox().height > 0),
    })),
    sections: Object.fromEntries(all("section").map((section) => [section.id, section.textContent])),
    tags: [...new Set(all("body *").map((element) => element.localName))],
    overflows: all("html, section").some((box) => box.scrollWidth > box.clientWidth),
    selection: getSelection().toString(),
  };
}

const commands = {
  look: async () => ({ ...(await page.evaluate(read)), complaints }),
  select: (text) => page.locator("#clients").getByText(text, { exact: true }).selectText(),
};

for await (const line of createInterface({ input: stdin })) {
  const [command, ...rest] = JSON.parse(line);
  stdout.write(`${JSON.stringify((await commands[command](...rest)) ?? null)}\n`);
}
await browser.close();
