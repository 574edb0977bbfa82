// Replaces the history entry of the form's POST by a GET, so that Back and Reload never offer to resubmit it.

history.replaceState(null, "", location.href);
