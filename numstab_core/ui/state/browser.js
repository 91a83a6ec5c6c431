// What only the browser can do for a page: time its polls, hold back a download, and guard an upload.

const AFTER_INPUT_MS = 1500; // a click or a key may have asked for a redraw, whose answer is not here yet
const AFTER_LINK_MS = 15000;
const LOST_POLL_MS = 5000; // a poll that has had no answer for so long is sent again
const RETRY_MS = 100;
const LEAVING = "An upload is still running, and leaving this page will drop it. Leave anyway?";

const isRedrawing = () => document.querySelector('[data-test-script-state="running"]') !== null;

function countUploads(page) {
  const send = XMLHttpRequest.prototype.send;
  XMLHttpRequest.prototype.send = function (body) {
    if (body instanceof FormData || body instanceof Blob) {
      page.uploads += 1;
      this.addEventListener("loadend", () => (page.uploads -= 1));
    }
    return send.call(this, body);
  };
}

function swallow(event) {
  event.preventDefault();
  event.stopImmediatePropagation();
}

// A redraw gives each download a new address, and the old one stops working before the button has been told.
function downloadAfterRedraw(keyClass) {
  if (isRedrawing()) setTimeout(downloadAfterRedraw, RETRY_MS, keyClass);
  else document.querySelector(`.${CSS.escape(keyClass)} button`)?.click();
}

function watchPage() {
  const page = { uploads: 0, quietUntil: 0, drawing: "", sentAt: 0, timer: 0 };
  const keepQuiet = (ms) => (page.quietUntil = Math.max(page.quietUntil, Date.now() + ms));
  const onClick = (event) => {
    const isLink = event.target.closest?.("a[href]:not([download])");
    const download = event.target.closest?.('[class*="st-key-download"]');
    if (isLink && page.uploads && !confirm(LEAVING)) return swallow(event);
    const mayTurnPage = isLink || event.target.closest?.('[data-testid="stButton"] button');
    keepQuiet(mayTurnPage ? AFTER_LINK_MS : AFTER_INPUT_MS);
    if (download && isRedrawing()) {
      swallow(event);
      downloadAfterRedraw([...download.classList].find((name) => name.startsWith("st-key-download")));
    }
  };
  countUploads(page);
  addEventListener("click", onClick, true);
  addEventListener("keydown", (event) => event.key === "Enter" && keepQuiet(AFTER_INPUT_MS), true);
  addEventListener("popstate", () => keepQuiet(AFTER_LINK_MS));
  addEventListener("beforeunload", (event) => page.uploads && event.preventDefault());
  return page;
}

export default function ({ data, setTriggerValue }) {
  const page = (window.numstabPage ??= watchPage());
  if (data.sentAt < page.sentAt) return; // while this script loads, Streamlit's calls to it can overtake each other
  page.sentAt = data.sentAt;
  if (data.drawing !== page.drawing) Object.assign(page, { drawing: data.drawing, quietUntil: 0 });

  function poll() {
    const mustWait = isRedrawing() || Date.now() < page.quietUntil;
    if (!mustWait) setTriggerValue("poll", data.sentAt);
    page.timer = setTimeout(poll, mustWait ? RETRY_MS : LOST_POLL_MS);
  }
  clearTimeout(page.timer);
  if (data.seconds) page.timer = setTimeout(poll, 1000 * data.seconds);
}
