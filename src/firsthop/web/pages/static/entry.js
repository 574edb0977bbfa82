// Adds a Copy button to each snippet. Browsers offer the clipboard only on https and loopback.

for (const snippet of navigator.clipboard ? document.querySelectorAll(".snippet") : []) {
  const button = snippet.querySelector("button");
  button.hidden = false;
  button.addEventListener("click", async () => {
    const copying = navigator.clipboard.writeText(snippet.querySelector("pre").textContent);
    button.textContent = await copying.then(() => "Copied", () => "Not copied");
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
}
