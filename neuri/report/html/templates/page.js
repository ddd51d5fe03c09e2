const findings = [...document.querySelectorAll(".finding")];
const value = (id) => document.getElementById(id).value;

function filter() {
  const words = value("words").toLowerCase().split(/\s+/);
  for (const finding of findings) {
    const data = finding.dataset;
    finding.hidden = !(
      ["symptom", "backend"].every((key) => !value(key) || data[key] === value(key)) &&
      words.every((word) => data.words.includes(word))
    );
  }
  const shown = findings.filter((finding) => !finding.hidden).length;
  document.getElementById("shown").textContent =
    shown < findings.length ? `${shown} of ${findings.length} shown` : "";
  for (const group of document.querySelectorAll(".group")) {
    group.hidden = !group.querySelector(".finding:not([hidden])");
    group.open ||= shown < findings.length && !group.hidden;
  }
}

function unfoldLinked() {
  const linked = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  linked?.setAttribute("open", "");
  linked?.closest(".group")?.setAttribute("open", "");
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that is served over plain HTTP has no clipboard API.
    const area = Object.assign(document.createElement("textarea"), { value: text });
    area.style.position = "fixed";
    document.body.append(area);
    area.select();
    const done = document.execCommand("copy");
    area.remove();
    return done;
  }
}

document.addEventListener("click", async ({ target }) => {
  if (!target.dataset?.copy) return;
  const label = (target.dataset.label ??= target.textContent);
  const text = target.closest(".texts").querySelector(`.${target.dataset.copy}`).textContent;
  target.textContent = (await copy(text)) ? "Copied" : "The browser refused";
  setTimeout(() => (target.textContent = label), 1500);
});

if (findings.length) {
  document.querySelector(".filters").addEventListener("input", filter);
  filter();
  addEventListener("hashchange", unfoldLinked);
  unfoldLinked();
}
