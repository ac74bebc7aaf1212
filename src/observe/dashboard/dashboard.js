// The dashboard: polls `status` and draws it. Clients choose many of the names in that answer, so
// strings only ever become text nodes and attribute values, never markup.

/**
 * @typedef {Partial<Record<string, number>>} Counts A count of 0 is left out.
 * @typedef {{client: string, index: string, open: number, oldest_wait_seconds: number,
 *   totals: Counts, per_second: Counts, errors: Counts}} Account
 * @typedef {{name: string, pipeline?: string, protected: boolean, steered: boolean,
 *   cause?: string, remedy?: string}} Target
 * @typedef {{id: ?string, kind: string, indices: string[], client: ?string, guarded: boolean,
 *   rate: ?number, done: number, total: number, seconds: number}} Task
 * @typedef {{threads: number, active: number, queue: number, rejected: number}} Pool
 * @typedef {{index: string, user: ?string, actions: number, bytes: number, oldest_seconds: number,
 *   waits: ?{for: string, cause?: string}}} Queue
 *
 * @typedef {object} Status
 * @property {{state: string, text: string, top_client: ?string}} diagnosis
 * @property {number} batches_in_flight
 * @property {number} waiting_requests
 * @property {{budget: number, used: number}} memory
 * @property {?{actions: number, bytes: number, max_bytes: number, dead_letter_bytes: number,
 *   at_least_once: string[], queues: Queue[]}} spool
 * @property {Counts} splitting_headers
 * @property {Target[]} targets
 * @property {Account[]} accounts
 * @property {Record<"goodput" | "offered" | "limit" | "proxy_seconds" | "cluster_seconds" |
 *   "oldest_wait_seconds", number[]>} history One sample a second, oldest first.
 * @property {{polling: string, bypass_share: ?number,
 *   nodes: {name: string, write: Pool, write_coordination?: Pool, search: Pool}[]}} cluster
 * @property {{waiting: number, running: Task[]}} tasks
 *
 * @typedef {{name: string, indices: string[], open: number, oldestWait: number, rates: Counts,
 *   load: number}} Client The sum of one client's accounts.
 * @typedef {"green" | "blue" | "amber" | "red" | "violet" | "grey"} Tone
 * @typedef {Node | string} Child
 */

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const HISTORY_SAMPLES = 120;
const MAX_ROWS = 50;
const COMPLETED = ["created", "updated", "noop", "deleted", "not_found", "failed", "abandoned", "spooled"];

/** @type {Record<string, Tone>} */
const TONES = {
  healthy: "green",
  slow: "blue",
  held: "amber",
  spooling: "amber",
  misconfigured: "amber",
  overloaded: "red",
  blocked: "red",
  unreachable: "red",
};

/** @type {Record<string, string>} */
const POLLING = {
  off: "Polling is off. Set poll_interval to see queues, and tasks started around the proxy.",
  forbidden: "The nodes' statistics need the cluster privilege “monitor”, which the proxy lacks.",
  failing: "The cluster did not answer the last poll.",
};

// Figures

const EXACT = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const ROUGH = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} value */
function amount(value) {
  return (value < 10 ? ROUGH : value < 1e6 ? EXACT : SHORT).format(value);
}

/** @param {number} seconds */
function duration(seconds) {
  if (seconds < 1) return `${amount(Math.round(seconds * 1e4) / 10)} ms`;
  if (seconds < 120) return `${amount(seconds)} s`;
  return seconds < 7200 ? `${amount(seconds / 60)} min` : `${amount(seconds / 3600)} h`;
}

/** @param {number} bytes */
function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${amount(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/** Never rounds to "none" or "all". @param {number} share */
function percent(share) {
  if (share > 0 && share < 0.01) return "under 1%";
  return share > 0.99 && share < 1 ? "over 99%" : `${Math.round(share * 100)}%`;
}

/** @param {Counts} counts @param {string[]} keys */
function sum(counts, ...keys) {
  return keys.reduce((total, key) => total + (counts[key] ?? 0), 0);
}

/** The keys and their counts, largest first. @param {Counts} counts */
function ranked(counts) {
  const keys = Object.keys(counts).sort((a, b) => sum(counts, b) - sum(counts, a));
  return keys.map((key) => `${key} (${amount(sum(counts, key))})`).join(", ");
}

// Elements

/** @param {Element} node @param {Record<string, string | number>} attributes @param {Child[]} children */
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  node.append(...children);
  return node;
}

/** @param {string} tag @param {string} classes @param {Child[]} children */
function html(tag, classes, ...children) {
  return fill(document.createElement(tag), classes ? { class: classes } : {}, children);
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {Child[]} children */
function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @param {Child[]} parts @param {() => Child} separator */
function between(parts, separator) {
  return parts.flatMap((part, n) => (n ? [separator(), part] : [part]));
}

/** One line, with the whole text as its tooltip. @param {string} text @param {string} classes */
function clipped(text, classes = "") {
  return fill(html("div", `clipped ${classes}`), { title: text }, [text]);
}

/** @param {string} text */
function note(text) {
  return html("div", "note", text);
}

/** A 0 is a dash, so that the other figures stand out. @param {number} value */
function figure(value, format = amount) {
  return value ? html("div", "", format(value)) : html("div", "nothing", "–");
}

/** @param {string} title */
function heading(title, remark = "") {
  return html("div", "heading", html("h2", "", title), html("span", "note", remark));
}

/**
 * @template T
 * @param {string[]} labels The columns that hold words.
 * @param {string[]} numbers The columns after those, which hold figures.
 * @param {T[]} items
 * @param {(item: T) => {key: string, cells: (Child | Child[])[]}} describe
 * @param {string} otherwise What to say if there are no items.
 */
function table(labels, numbers, items, describe, otherwise) {
  if (!items.length) return otherwise ? [html("p", "note", otherwise)] : [];
  /** @param {string} tag @param {(Child | Child[])[]} cells */
  const row = (tag, cells) =>
    cells.map((cell, n) => html(tag, n < labels.length ? "" : "number", ...[cell].flat()));
  const head = html("thead", "", html("tr", "", ...row("th", [...labels, ...numbers])));
  const rows = items.slice(0, MAX_ROWS).map(describe);
  const body = rows.map(({ key, cells }) => fill(html("tr", ""), { "data-key": key }, row("td", cells)));
  const more = items.length - rows.length;
  const rest = more ? [html("p", "note", `And ${amount(more)} more, which are in status.`)] : [];
  return [html("table", "", head, html("tbody", "", ...body)), ...rest];
}

/** @param {Node} node */
function identity(node) {
  return node instanceof Element ? `${node.nodeName} ${node.getAttribute("data-key")}` : "";
}

/**
 * Makes the children of `parent` equal to `wanted`. What has not changed is left alone, and with it
 * the reader's selection and any open tooltip.
 * @param {Element} parent @param {Node[]} wanted
 */
function patch(parent, wanted) {
  const spare = [...parent.childNodes];
  const kept = wanted.map((node) => {
    const found = spare.findIndex((old) => identity(old) === identity(node));
    return found < 0 ? node : update(spare.splice(found, 1)[0], node);
  });
  spare.forEach((old) => old.remove());
  kept.forEach((node, n) => {
    if (parent.childNodes[n] !== node) parent.insertBefore(node, parent.childNodes[n] ?? null);
  });
}

/** @param {Node} old @param {Node} wanted */
function update(old, wanted) {
  if (old.isEqualNode(wanted)) return old;
  if (old instanceof Element && wanted instanceof Element) {
    for (const name of old.getAttributeNames()) {
      if (!wanted.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of wanted.attributes) old.setAttribute(name, value);
    patch(old, [...wanted.childNodes]);
  } else {
    old.nodeValue = wanted.nodeValue;
  }
  return old;
}

/** @param {string} id @param {Node[]} children */
function show(id, children) {
  patch(/** @type {Element} */ (document.getElementById(id)), children);
}

// Plots

/** A round number, with a round half, that is at least `value`. @param {number} value */
function ceiling(value) {
  const decade = 10 ** Math.floor(Math.log10(value));
  return decade * ([1, 2, 4, 6, 8].find((step) => step * decade >= value) ?? 10);
}

/**
 * @param {string} title
 * @param {(value: number) => string} format
 * @param {number} least The lowest top of the scale, so that noise is not drawn as a mountain.
 * @param {{label: string, tone: Tone, values: number[]}[]} series The first is shaded, and in front.
 */
function plot(title, format, least, series) {
  const [y, height, last] = [8, 86, HISTORY_SAMPLES - 1];
  const top = ceiling(Math.max(least, ...series.flatMap(({ values }) => values)));
  const scale = [0, 0.5, 1].flatMap((share) => {
    const level = y + height * (1 - share);
    const label = share ? format(top * share) : "0";
    return [
      svg("line", { x2: "100%", y1: level, y2: level }),
      svg("text", { x: -6, y: level + 4, "text-anchor": "end" }, label),
    ];
  });
  const lines = series.map(({ tone, values }, n) => {
    const first = HISTORY_SAMPLES - values.length;
    const points = values.map((value, x) => `${first + x},${(1 - value / top).toFixed(3)}`).join(" ");
    const shade = n ? [] : [svg("polygon", { points: `${first},1 ${points} ${last},1` })];
    return svg("g", { class: tone }, ...shade, svg("polyline", { points }));
  });
  const area = { y, width: "100%", height, viewBox: `0 0 ${last} 1` };
  const legend = series.map(({ label, tone, values }) =>
    html("span", tone, `${label} `, html("b", "", format(values.at(-1) ?? 0))),
  );
  const drawing = svg(
    "svg",
    { class: "plot", role: "img", "aria-label": `${title}, over the last two minutes` },
    ...scale,
    svg("text", { y: y + height + 15 }, "2 min ago"),
    svg("text", { x: "100%", y: y + height + 15, "text-anchor": "end" }, "now"),
    svg("svg", { ...area, preserveAspectRatio: "none" }, ...lines.reverse()),
  );
  return html("figure", "", html("h2", "", title), html("div", "legend", ...legend), drawing);
}

/** @param {Status} status */
function plots({ history }) {
  return [
    plot("Actions per second", amount, 10, [
      { label: "goodput", tone: "green", values: history.goodput },
      { label: "offered, with retries", tone: "amber", values: history.offered },
    ]),
    plot("Batches allowed in flight", amount, 4, [
      { label: "limit", tone: "blue", values: history.limit },
    ]),
    plot("Wait per request", duration, 0.01, [
      { label: "cluster", tone: "blue", values: history.cluster_seconds },
      { label: "proxy", tone: "violet", values: history.proxy_seconds },
      { label: "oldest waiter", tone: "grey", values: history.oldest_wait_seconds },
    ]),
  ];
}

// Clients

/** @param {Account[]} accounts */
function byClient(accounts) {
  /** @type {Map<string, Client>} */
  const clients = new Map();
  for (const { client: name, index, open, oldest_wait_seconds, per_second } of accounts) {
    const client = clients.get(name) ?? { name, indices: [], open: 0, oldestWait: 0, rates: {}, load: 0 };
    clients.set(name, client);
    const load = open + sum(per_second, "requested", "searches", "by_query_calls", "by_query_documents");
    // Indices that a busy client has left would misplace its load.
    if (load || !client.load) client.indices.push(index);
    client.load += load;
    client.open += open;
    client.oldestWait = Math.max(client.oldestWait, oldest_wait_seconds);
    for (const key of Object.keys(per_second)) {
      client.rates[key] = sum(client.rates, key) + sum(per_second, key);
    }
  }
  return [...clients.values()];
}

/** The clients' names as last shown. @type {string[]} */
let standing = [];

/**
 * Busiest first, but a client passes another only when twice as busy, so that rows stay put.
 * @param {Client[]} clients
 */
function inSteadyOrder(clients) {
  const places = new Map(standing.map((name, place) => [name, place]));
  /** @param {Client} client */
  const place = ({ name }) => places.get(name) ?? places.size;
  /** @type {Client[]} */
  const order = [];
  for (const client of clients.sort((a, b) => place(a) - place(b) || b.load - a.load)) {
    const passed = order.findIndex((ahead) => client.load > 2 * ahead.load);
    order.splice(passed < 0 ? order.length : passed, 0, client);
  }
  standing = order.map(({ name }) => name);
  return order;
}

/**
 * What a client is doing, in words: its main activities, and the shares that bear them out.
 * @param {Client} client @param {Task[]} tasks
 */
function doing({ name, rates, open }, tasks) {
  /** @type {[string, Tone][]} */
  const activities = [];
  /** @type {string[]} */
  const shares = [];
  /** @param {string} key @param {number} whole @param {string} words */
  const share = (key, whole, words) => {
    const part = whole && Math.min(1, sum(rates, key) / whole);
    if (part) shares.push(`${percent(part)} ${words}`);
    return part;
  };

  /** @type {[string, string, string, Tone][]} */
  const results = [
    ["created", "created", "Writing new documents", "green"],
    ["updated", "updated", "Updating documents", "blue"],
    ["noop", "no-ops", "Making updates that change nothing", "amber"],
    ["deleted", "deleted", "Deleting documents", "blue"],
    ["not_found", "not found", "Deleting documents that are not there", "amber"],
    ["spooled", "spooled", "Writing to the spool", "green"],
    ["failed", "failed", "Sending writes that fail", "red"],
    ["abandoned", "abandoned", "Leaving before its writes are answered", "red"],
  ];
  const completed = sum(rates, ...COMPLETED);
  results.sort(([a], [b]) => sum(rates, b) - sum(rates, a));
  for (const [key, words, activity, tone] of results) {
    const part = share(key, completed, words);
    if (part >= 0.25 || (part && !activities.length)) activities.push([activity, tone]);
  }
  if (open && !completed) activities.push(["Waiting for its writes", "amber"]);
  const offered = sum(rates, "offered");
  if (share("rejected", offered, "of attempts rejected")) activities.push(["Being pushed back", "red"]);
  if (share("blocked", offered, "of attempts blocked")) activities.push(["Index blocked", "red"]);

  const searches = sum(rates, "searches");
  if (share("empty_searches", searches, "of searches empty") >= 0.8) {
    activities.push(["Polling with searches that find nothing", "violet"]);
  } else if (searches) {
    activities.push(["Searching", "blue"]);
  }
  share("reused_searches", searches, "answered by a lease");
  if (share("partial_searches", searches, "of searches partial")) {
    activities.push(["Getting partial results", "red"]);
  }
  if (share("failed_searches", searches, "of searches failed") >= 0.25) {
    activities.push(["Sending searches that fail", "red"]);
  }

  const running = tasks.filter((task) => task.client === name).length;
  if (running || sum(rates, "by_query_calls")) activities.push(["Running by-query tasks", "amber"]);
  if (running) shares.push(`${amount(running)} running`);
  share("by_query_refused", sum(rates, "by_query_calls"), "of by-query calls refused");

  const words = activities.map(([text, tone]) => html("span", `toned ${tone}`, text));
  if (!words.length) return [html("div", "nothing", "Idle")];
  return [html("div", "", ...between(words, () => " · ")), note(shares.join(", "))];
}

/** @param {Status} status */
function clients({ accounts, tasks }) {
  /** @param {Client} client */
  const describe = (client) => {
    const { name, indices, rates, oldestWait } = client;
    /** @param {string} seconds @param {string} calls */
    const mean = (seconds, calls) => sum(rates, calls) && sum(rates, seconds) / sum(rates, calls);
    const searchTime = mean("search_seconds", "searches");
    const cells = [
      [clipped(name, "name"), clipped(indices.sort().join(", "), "note")],
      doing(client, tasks.running),
      figure(sum(rates, "requested")),
      figure(sum(rates, "offered")),
      figure(sum(rates, ...COMPLETED)),
      [figure(sum(rates, "searches")), note(searchTime ? duration(searchTime) : "")],
      [figure(mean("proxy_seconds", "requests"), duration), note(oldestWait >= 1 ? `oldest ${duration(oldestWait)}` : "")],
      figure(mean("cluster_seconds", "requests"), duration),
    ];
    return { key: name, cells };
  };
  const numbers = ["Requested/s", "Offered/s", "Completed/s", "Searches/s", "In proxy", "In cluster"];
  const items = inSteadyOrder(byClient(accounts));
  return [
    heading("Clients", "over the last 10 seconds; writes are counted in actions, and times are per request"),
    ...table(["Client and indices", "Doing"], numbers, items, describe, "No client has written or searched yet."),
  ];
}

/** @param {Status} status */
function totals({ accounts }) {
  if (!accounts.length) return [];
  const keys = ["requested", "created", "updated", "noop", "deleted", "failed", "searches", "empty_searches"];
  const numbers = ["Requested", "Created", "Updated", "No-op", "Deleted", "Failed", "Searches", "Empty"];
  /** @param {Account} account */
  const describe = ({ client, index, totals, errors }) => ({
    key: JSON.stringify([client, index]),
    cells: [
      [clipped(client, "name"), clipped(index, "note")],
      note(ranked(errors)),
      ...keys.map((key) => figure(sum(totals, key))),
    ],
  });
  // The busiest are shown, by name, so that rows stay put.
  const items = accounts.slice(0, MAX_ROWS);
  items.sort((a, b) => a.client.localeCompare(b.client) || a.index.localeCompare(b.index));
  items.push(...accounts.slice(MAX_ROWS));
  return [heading("Totals"), ...table(["Client and index", "Errors"], numbers, items, describe, "")];
}

// The cluster

/** @param {Status} status */
function tasks({ tasks: { running, waiting } }) {
  /** @param {Task} task */
  const describe = ({ id, kind, indices, client, guarded, rate, done, total, seconds }) => ({
    key: id ?? "",
    cells: [
      [clipped(kind.replaceAll("_", " "), "name"), clipped(indices.join(", "), "note")],
      [clipped(client ?? "(bypassing)"), clipped(id ?? "", "note")],
      [figure(done), note(total ? `of ${amount(total)}` : "")],
      [rate === null ? "no limit" : amount(rate), note(guarded ? "guarded" : "")],
      duration(seconds),
    ],
  });
  const remark = running.length || waiting ? `${amount(running.length)} running, ${amount(waiting)} waiting` : "";
  return [
    heading("By-query tasks", remark),
    ...table(["Task", "Client"], ["Done", "Docs/s", "Age"], running, describe, "None is running."),
  ];
}

/** @param {Status} status */
function nodes({ cluster: { polling, bypass_share, nodes } }) {
  /** @param {Pool} pool */
  const cells = ({ threads, active, queue, rejected }) => [
    [html("div", "", amount(queue)), note(`${active}/${threads} busy`)],
    figure(rejected),
  ];
  const coordinates = nodes.some((node) => node.write_coordination);
  const absent = coordinates ? ["", ""] : [];
  /** @param {typeof nodes[number]} node */
  const describe = ({ name, write, write_coordination, search }) => ({
    key: name,
    cells: [
      clipped(name, "name"),
      ...cells(write),
      ...cells(search),
      ...(write_coordination ? cells(write_coordination) : absent),
    ],
  });
  const numbers = ["Write queue", "Writes rejected", "Search queue", "Searches rejected"];
  if (coordinates) numbers.push("Coordination queue", "Bulks rejected");
  const trouble = POLLING[polling];
  return [
    heading("Nodes", bypass_share === null ? "" : `${percent(bypass_share)} of writes bypass this proxy`),
    ...(trouble ? [html("p", "note", trouble)] : []),
    ...table(["Node"], numbers, nodes, describe, trouble ? "" : "No node has reported yet."),
  ];
}

/** @param {Status} status */
function targets({ targets, splitting_headers }) {
  // A target is listed once for each set of credentials.
  const distinct = [...new Map(targets.map((target) => [JSON.stringify(target), target])).values()];
  distinct.sort((a, b) => Number(a.protected) - Number(b.protected) || a.name.localeCompare(b.name));
  /** @param {Target} target */
  const describe = (target) => ({
    key: target.name,
    cells: [
      [clipped(target.name, "name"), clipped(target.pipeline ? `pipeline ${target.pipeline}` : "", "note")],
      target.protected
        ? html("span", "toned green", target.steered ? "Protected, steered" : "Protected")
        : html("span", "toned amber", "Unprotected"),
      [html("div", "", target.cause ?? ""), note(target.remedy ? `Remedy: ${target.remedy}` : "")],
    ],
  });
  const headers = ranked(splitting_headers);
  return [
    heading("Targets", "where protected, a retry cannot duplicate a document that came without an id"),
    ...table(["Target", "Protection", "Cause"], [], distinct, describe, "None has been looked up yet."),
    ...(headers ? [html("p", "", `Headers that keep requests from merging: ${headers}`)] : []),
  ];
}

/** @param {Status} status */
function spool({ spool }) {
  if (!spool?.bytes) return [];
  /** @param {Queue} queue */
  const describe = ({ index, user, actions, bytes, oldest_seconds, waits }) => ({
    key: JSON.stringify([index, user]),
    cells: [
      [clipped(index, "name"), clipped(user ?? "", "note")],
      waits ? [html("span", "toned amber", `Waiting for the ${waits.for}`), clipped(waits.cause ?? "", "note")] : "Delivering",
      amount(actions),
      duration(oldest_seconds),
      size(bytes),
    ],
  });
  const remarks = [
    spool.dead_letter_bytes && `Dead letters take ${size(spool.dead_letter_bytes)}. See “bulkweir dead-letters list”.`,
    spool.at_least_once.length && `Delivered at least once: ${spool.at_least_once.join(", ")}`,
  ];
  return [
    heading("Spool", `acknowledged and not yet stored; ${size(spool.bytes)} of ${size(spool.max_bytes)} on the disk`),
    ...table(["Target and user", "State"], ["Actions", "Oldest", "Size"], spool.queues, describe, "All has been delivered."),
    ...remarks.flatMap((text) => (text ? [html("p", "", text)] : [])),
  ];
}

// The page

/** @param {Status} status */
function figures({ batches_in_flight, waiting_requests, memory, spool, tasks, cluster }) {
  const facts = [
    ["In flight", amount(batches_in_flight)],
    ["Waiting", amount(waiting_requests)],
    ["Memory", `${EXACT.format(memory.used / 2 ** 20)} of ${EXACT.format(memory.budget / 2 ** 20)} MiB`],
    ["By-query tasks", amount(tasks.running.length)],
  ];
  if (spool?.bytes) facts.push(["Spooled", amount(spool.actions)]);
  if (cluster.bypass_share !== null) facts.push(["Bypassing", percent(cluster.bypass_share)]);
  return facts.map(([term, value]) => html("div", "", html("dt", "", term), html("dd", "", value)));
}

/** @param {string} label @param {Tone} tone @param {Child[]} text */
function diagnose(label, tone, ...text) {
  document.title = `${label} · bulkweir`;
  show("diagnosis", [html("div", `verdict ${tone}`, html("strong", "toned", label), html("p", "", ...text))]);
}

/** @returns {Promise<Status>} */
async function fetchStatus() {
  const reply = await fetch("status", { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!reply.ok) throw new Error(`status ${reply.status}`);
  return reply.json();
}

/** @type {Date | undefined} */
let lastAnswer;

async function refresh() {
  const status = await fetchStatus().catch(() => undefined);
  setTimeout(refresh, POLL_MS);
  document.body.classList.toggle("stale", !status);
  if (!status) {
    const shown = lastAnswer ? ` The figures below are from ${lastAnswer.toLocaleString()}.` : "";
    diagnose("No answer", "red", `The proxy cannot be reached.${shown} This page keeps trying.`);
    return;
  }
  lastAnswer = new Date();
  const { state, top_client } = status.diagnosis;
  const [label, ...rest] = status.diagnosis.text.split(": ");
  const text = rest.join(": ");
  // Isolated, or a right-to-left name could turn the rest of the sentence around.
  const parts = top_client ? between(text.split(top_client), () => html("bdi", "", top_client)) : [text];
  diagnose(label, TONES[state] ?? "grey", ...parts);
  for (const [id, draw] of Object.entries({ figures, plots, spool, clients, tasks, nodes, targets, totals })) {
    show(id, draw(status));
  }
}

refresh();
