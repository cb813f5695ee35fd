for (const button of document.querySelectorAll('.sortable button')) {
  button.addEventListener('click', () => {
    const title = button.parentElement;
    const body = title.closest('table').tBodies[0];
    const cells = [...body.rows].map(row => row.cells[title.cellIndex]);
    const numeric = cells.some(cell => 'value' in cell.dataset);
    const before = title.getAttribute('aria-sort');
    const descending = before ? before === 'ascending' : numeric;
    const value = cell => Number(cell.dataset.value ?? -Number.MAX_VALUE);
    const order = numeric
      ? (a, b) => value(a) - value(b)
      : (a, b) => a.textContent.localeCompare(b.textContent, undefined, {numeric: true});
    cells.sort((a, b) => (descending ? order(b, a) : order(a, b)));
    for (const other of title.parentElement.cells) other.removeAttribute('aria-sort');
    title.setAttribute('aria-sort', descending ? 'descending' : 'ascending');
    body.append(...cells.map(cell => cell.parentElement));
  });
}
