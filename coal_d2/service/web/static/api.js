// Requests to the REST API.

const REQUEST_TIMEOUT_MS = 5000;
const HIDDEN_TAB_POLL_MS = 500;
const HTTP_NO_CONTENT = 204;

export function buildApiUrl(path, query = {}) {
  // A relative URL would inherit credentials from the page's URL, and fetch rejects a URL that has any.
  return `${location.origin}${location.pathname}api/${path}?${new URLSearchParams(query)}`;
}

/** Returns the response as JSON, as a Blob for an image, or as null if it is empty. Throws on an error status. */
export async function requestApi(path, { query, method = "GET", body } = {}) {
  const options = { method, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) };
  if (body) {
    options.headers = { "content-type": "application/json" };
    options.body = JSON.stringify(body);
  }
  const response = await fetch(buildApiUrl(path, query), options);
  if (!response.ok) {
    const error = await response.json().catch(() => ({}));
    throw new Error(error.detail ?? response.statusText);
  }
  if (response.status === HTTP_NO_CONTENT) return null;
  const isImage = response.headers.get("content-type").startsWith("image/");
  return isImage ? response.blob() : response.json();
}

/**
 * Calls `onResult` with each result of `fetchResult`, waiting `intervalMs` between calls, while the tab is visible.
 * Returns a function that stops the polling and discards a pending result.
 */
export function startPolling(fetchResult, onResult, intervalMs) {
  let timer;
  let isStopped = false;

  async function poll() {
    if (!document.hidden) {
      try {
        const result = await fetchResult();
        if (!isStopped) onResult(result);
      } catch {
        // The status poll shows a banner when the connection is lost.
      }
    }
    if (!isStopped) timer = setTimeout(poll, document.hidden ? HIDDEN_TAB_POLL_MS : intervalMs);
  }

  poll();
  return () => {
    isStopped = true;
    clearTimeout(timer);
  };
}
