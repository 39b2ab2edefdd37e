# `jobtrack run` puts this folder, or those in it, first on PATH. Each command there runs the next one of its name.
# That is the run's stand-in or, if the state directory has been erased, the real one. A shell remembers where it has
# found a command, so without this step it would go on calling a stand-in that is gone.
# The variables have long names because the user's own are passed on.
jobtrack_folder=${jobtrack_file%/*} jobtrack_name=${jobtrack_file##*/}

# The caller may have looked this file up, and then called it with another PATH.
jobtrack_path=$PATH jobtrack_pid=$PPID
while [[ :$jobtrack_path: != *":$jobtrack_folder:"* && -r /proc/$jobtrack_pid/environ ]]; do
  while IFS= read -rd '' jobtrack_word; do
    [[ :${jobtrack_word#PATH=}: == *":$jobtrack_folder:"* && $jobtrack_word == PATH=* ]] && jobtrack_path=${jobtrack_word#PATH=}
  done <"/proc/$jobtrack_pid/environ"
  read -r jobtrack_word <"/proc/$jobtrack_pid/stat"
  jobtrack_word=${jobtrack_word##*) ? }
  jobtrack_pid=${jobtrack_word%% *}
done 2>/dev/null

# A site's wrapper may search PATH for the real command, and must not find this file again.
jobtrack_rest=:$PATH:
while [[ $jobtrack_rest == *":$jobtrack_folder:"* ]]; do jobtrack_rest=${jobtrack_rest/":$jobtrack_folder:"/:}; done
jobtrack_rest=${jobtrack_rest#:}
PATH=${jobtrack_rest%:}

jobtrack_rest=:$jobtrack_path:
jobtrack_rest=${jobtrack_rest#*":$jobtrack_folder"}
# /usr/bin is for a caller that has replaced itself with this file, and whose PATH is therefore lost.
jobtrack_rest=${jobtrack_rest#:}/usr/bin:
while [[ $jobtrack_rest ]]; do
  jobtrack_word=${jobtrack_rest%%:*} jobtrack_rest=${jobtrack_rest#*:}
  jobtrack_word=${jobtrack_word:-.}/$jobtrack_name
  [[ ! $jobtrack_word -ef $0 && -f $jobtrack_word && -x $jobtrack_word ]] && exec "$jobtrack_word" "$@"
done
echo "$jobtrack_name: command not found" >&2
exit 127
