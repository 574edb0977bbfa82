// Runs on every page: shows times in the visitor's time zone, and ignores the second click of a double click.

import { formatTime } from "./times.js";

for (const element of document.querySelectorAll("time[datetime]")) {
  element.textContent = formatTime(element.dateTime);
}

// The second click would repeat the action, or press whichever button has since taken the first one's position.
function ignoreRepeatedClick(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}
document.addEventListener("click", ignoreRepeatedClick, { capture: true });
