"use strict";

// Reloads a live report, unless the reader is typing, choosing, selecting or looking elsewhere.
const live = document.getElementById("live");
if (live) {
  setInterval(() => {
    const busy = document.activeElement.matches("select, [type=search]") || !getSelection().isCollapsed;
    if (live.checked && !busy && !document.hidden) location.reload();
  }, 20000);
}

// The episode table keeps its state in the address, so the skip link must leave that alone.
document.querySelector(".skip").addEventListener("click", (event) => {
  event.preventDefault();
  document.getElementById("main").focus();
});
