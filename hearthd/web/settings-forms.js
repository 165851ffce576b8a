// What a person's settings and the owner's view share. Neither is in the first load.

/**
 * What the person has changed, and nothing else, so that another device's changes stand.
 * @param {Iterable<HTMLInputElement>} fields
 * @returns {Record<string, any>}
 */
export function changedFields(fields) {
  /** @type {Record<string, string | boolean>} */
  const changed = {};
  for (const { name, type, checked, defaultChecked, value, defaultValue } of fields) {
    if (name && type === "checkbox" && checked !== defaultChecked) changed[name] = checked;
    if (name && type !== "checkbox" && value !== defaultValue) changed[name] = value;
  }
  return changed;
}

/**
 * For a dialog that revokes a key.
 * @param {{ made: string[] }} key
 */
export const keysMadeBy = ({ made }) =>
  made.length ? ` It added these keys, which will still work: ${made.join(", ")}.` : "";
