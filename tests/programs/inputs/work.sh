# Functions, arrays, expansions, arithmetic, patterns and traps. Nothing here starts a process.
declare -A length
words=(the quick brown fox {a..c}{1,2})
for word in "${words[@]}"; do length[$word]=${#word}; done
factorial() {
    local n=$1
    if ((n < 2)); then result=1; return; fi
    factorial $((n - 1))
    ((result *= n))
}
factorial 10
printf '%8d %q %s\n' "$result" "a b" "${words[1]^^}"
case ${words[2]} in b*n) echo "${words[2]/ow/ai}" "${words[*]:1:2}" ;; esac
[[ 2024-02-29 =~ ([0-9]+)-([0-9]+) ]] && echo "${BASH_REMATCH[2]}"
while IFS=' ' read -r first _; do lines+=${first:0:1}; done <work.sh
trap 'echo "$lines"' EXIT
eval 'echo work.s[h] ~' && type -t factorial && declare -p length && declare -f factorial
test -d /nowhere || cd /nowhere || true
